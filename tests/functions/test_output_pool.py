"""Freed results are recycled, and a result that anything refers to never changes."""

import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import normops
from library_cases import normal, run_python
from normops import pool

X = normal((512, 1024))


@pytest.fixture(autouse=True)
def _fresh_pool():
    pool.release()
    yield
    pool.set_limit(pool.MAX_BYTES)
    pool.set_poisoned(False)
    pool.release()


def test_a_freed_result_is_reused():
    addresses = {normops.layer_norm(X).ctypes.data for _ in range(5)}
    assert len(addresses) == 1
    assert X.nbytes <= pool.held_bytes() < 2 * X.nbytes


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: y[3:, ::2].T, memoryview, lambda y: y.view(np.int32)[5]]
)
def test_a_view_keeps_its_result(keep):
    kept = keep(normops.layer_norm(X))
    before = np.array(kept)
    for _ in range(3):
        normops.layer_norm(-X)
    assert_array_equal(kept, before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensor_views_and_saved_tensors_keep_their_result(dtype):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).to(getattr(torch, dtype))
    expected, weight = normops.layer_norm(x).clone(), torch.ones_like(x, requires_grad=True)
    view = normops.layer_norm(x)[7].detach()
    loss = (normops.layer_norm(x) * weight).sum()
    for _ in range(3):
        normops.layer_norm(-x)
    loss.backward()
    assert pool.held_bytes() > 0
    assert torch.equal(view, expected[7])
    assert torch.equal(weight.grad, expected)


def test_limit_and_release():
    pool.set_limit(3 * X.nbytes)
    results = [normops.layer_norm(X) for _ in range(6)]
    assert 0 < pool.held_bytes() <= 3 * X.nbytes
    pool.release()
    assert pool.held_bytes() == 0
    pool.set_limit(0)
    assert_array_equal(normops.layer_norm(X), results[0])
    assert pool.held_bytes() == 0


@pytest.mark.parametrize("size", [-1, pool.MAX_BYTES + 1])
def test_limit_must_be_in_range(size):
    with pytest.raises(ValueError, match="size must be between 0 and"):
        pool.set_limit(size)


def test_poison_shows_what_was_not_written():
    normops.layer_norm(X)
    pool.set_poisoned(True)
    assert np.isnan(pool.empty(X.shape, X.dtype, X.nbytes)).all()


def test_environment_turns_it_off():
    code = """
        import numpy, normops
        normops.layer_norm(numpy.ones((512, 1024), "float32"))
        print(normops.pool.held_bytes())
    """
    assert run_python(code, env={**os.environ, "NORMOPS_POOL": "0"}) == "0"


@pytest.mark.parametrize("intruder", ["takes", "releases"])
def test_a_handler_may_call_in_at_any_line(intruder):
    """As a signal handler or a finalizer does. The pool's lock does not stop its own thread."""

    def take(size=pool.SMALLEST):
        return pool.empty((size,), np.dtype("u1"), size)

    def interrupted_at(stop):
        lines, results = itertools.count(), []

        def trace(frame, event, _):
            if event == "line" and next(lines) == stop:
                results.append(take()) if intruder == "takes" else pool.release()
            return trace

        pool.release()
        take(), take(4 * pool.SMALLEST)
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            results.append(take())
        finally:
            sys.settrace(previous)
        return [result.ctypes.data for result in results]

    for stop in range(30):
        addresses = interrupted_at(stop)
        assert len(set(addresses)) == len(addresses)


def test_threads_never_share_a_block():
    def keeps_its_values(value):
        result = pool.empty((pool.SMALLEST,), np.dtype("u1"), pool.SMALLEST)[1:]
        result[...] = value
        time.sleep(0)
        return (result == value).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(keeps_its_values, list(range(250)) * 4))
