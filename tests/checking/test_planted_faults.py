"""Every planted fault is caught on the kind that names it, with the right cause."""

import itertools

import numpy as np
import pytest

import faulty_formulas
import faulty_gradients  # noqa: F401
import faulty_memory
import normops
from check_support import altered, examine, failures
from honest_kernels import gradients, textbook_backward, two_pass
from normbench.cases import corpus
from normbench.checking.causes import BY_SYMPTOM, CAUSES
from planted import FAULTS


def each(faults):
    return pytest.mark.parametrize("fault", faults, ids=lambda fault: fault.backend.name)


@pytest.fixture(autouse=True)
def forget():
    faulty_memory.MEMORY.clear()


@each(FAULTS)
def test_the_fault_is_caught_on_its_kind(fault):
    findings = examine(fault.backend, [fault.kind], fault.dtypes).findings
    assert [f.dtype for f in findings if f.status in ("wrong", "crashed")] == list(fault.dtypes)
    for finding in findings:
        usual = [c.text.split("} ")[-1] for c in CAUSES if fault.kind in c.kinds]
        fitting = [fault.cause] if fault.cause else [*usual, BY_SYMPTOM.get(fault.kind, "none")]
        assert any(text in finding.cause for text in fitting), finding
        assert finding.fails == corpus.KINDS[fault.kind].core


@each([fault for fault in FAULTS if fault.subtle])
def test_a_subtle_fault_passes_on_ordinary_input(fault):
    assert failures(examine(fault.backend, ["ordinary"], fault.dtypes)) == []


def test_every_kind_has_a_planted_fault():
    elsewhere = {"examples", "large", "stream"}  # The last needs a GPU.
    elsewhere |= {name for name, kind in corpus.KINDS.items() if kind.form}  # test_checking_forms
    elsewhere |= {kind.name for kind in corpus.steps.KINDS}  # test_step_faults
    assert {fault.kind for fault in FAULTS} == set(corpus.KINDS) - elsewhere


def test_the_usual_eps_misses_the_documented_examples():
    (finding,) = examine(faulty_formulas.eps_fixed, ["examples"], ["float64"]).findings
    assert finding.fails
    assert finding.cause == "eps is fixed at 1e-05. If that is by design, declare `eps=1e-05`."


def test_offsets_that_wrap_are_caught_in_the_last_rows():
    """At 2^20 here, which needs less memory than 2^32."""

    def wrapping(x, gamma, beta, eps):
        return two_pass(x.ravel()[np.arange(x.size) % 2**20].reshape(x.shape), gamma, beta, eps)

    kinds = [altered(corpus.KINDS["large"], repeats=4)]
    assert [f.status for f in examine(wrapping, kinds, ["float32"]).findings] == ["wrong"]
    assert [f.status for f in examine(two_pass, kinds, ["float32"]).findings] == ["ok"]


def properties(backend):
    checks = examine(backend, ["ordinary"], ["float32"], properties=True)
    assert failures(checks) == []
    (found,) = checks.properties
    return found.repeatable, found.batch_invariant


def test_honest_kernels_have_both_properties():
    assert properties(two_pass) == properties(textbook_backward) == (True, True)


def test_bits_that_depend_on_the_batch_are_reported():
    def by_batch_size(x, gamma, beta, eps):
        wide = x.astype(np.float64) if x.shape[1] < 64 else x
        return two_pass(wide, gamma, beta, eps).astype(x.dtype)

    assert properties(by_batch_size) == (True, False)


def test_sums_in_a_changing_order_are_reported():
    calls = itertools.count()

    @normops.backend(direction="backward")
    def atomics(dy, x, gamma, eps):
        return gradients(dy, x, gamma, eps, total=lambda t: np.roll(t, next(calls), 0).sum(0))

    assert properties(atomics) == (False, True)
