"""Registered, broken and third-party backends, and plain functions as backends."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import normops
from library_cases import EPS, call, grade, normal, operands_for, run_python
from normops import dispatch, registry
from normops.operations import OPS

X = normal((3, 40))


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    registry.names()
    monkeypatch.setattr(registry, "_sources", dict(registry._sources))
    monkeypatch.setattr(registry, "_loaded", dict(registry._loaded))
    monkeypatch.setattr(dispatch.plans, "_plans", {})


def textbook(x, gamma, beta, eps):
    centred = x - x.mean(-1, keepdims=True)
    return gamma * centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) + beta


def test_built_ins_are_listed():
    assert {"numpy", "numba", "torch", "cupy", "jax"} <= set(registry.names())


def test_a_plain_function_is_a_backend():
    normops.register("mine", textbook)
    assert registry.get("mine").name == "mine"
    assert_allclose(normops.layer_norm(X, backend="mine"), normops.layer_norm(X), atol=1e-6)
    with pytest.raises(normops.UnsupportedError, match="'mine' takes layer_norm, not rms_norm"):
        normops.rms_norm(X, backend="mine")


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="'numba' is already registered"):
        normops.register("numba", textbook)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no_such_module_anywhere:kernel", "ModuleNotFoundError"),
        ("math:no_such_name", "AttributeError"),
        ("math:pi", "a backend is a function or a Backend, got float"),
        (lambda x: x, r"must take \(x, gamma, beta, eps\)"),
    ],
)
def test_a_broken_backend_hurts_no_other(source, cause):
    normops.register("broken", source)
    with pytest.raises(normops.UnavailableError, match=f"'broken' failed to load.*{cause}"):
        normops.layer_norm(X, backend="broken")
    assert "broken" in registry.names()
    assert normops.layer_norm(X, backend="numpy").shape == X.shape


def test_a_missing_requirement_comes_with_its_remedy():
    needy = normops.backend()(textbook)
    needy.requires = {"no_such_module_anywhere": "ask for it"}
    with pytest.raises(normops.UnavailableError, match="is not installed: ask for it"):
        normops.layer_norm(X, backend=needy)


def test_entry_points_add_backends_but_replace_none(tmp_path):
    (tmp_path / "outsider.py").write_text("def kernel(x, gamma, beta, eps):\n    return x * 0 + 7")
    folder = tmp_path / "outsider-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: outsider\nVersion: 1.0\n")
    entries = ["seven = outsider:kernel", "numpy = outsider:kernel", "gone = nowhere:kernel"]
    (folder / "entry_points.txt").write_text("\n".join(["[normbench.backends]", *entries]))
    code = """
        import normops
        print(*(normops.layer_norm([1, 1], backend=name)[0] for name in ("seven", "numpy")))
        print("gone" in normops.registry.names())
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert run_python(code, env={**os.environ, "PYTHONPATH": path}) == "7.0 0.0\nTrue"


@pytest.mark.parametrize(
    ("declared", "arguments", "reason"),
    [
        ({"dtypes": "float64"}, {}, "takes float64, not float32"),
        ({"strided": False}, {"x": X[:, ::2]}, "takes contiguous arrays only"),
        ({"mixed": False}, {"gamma": np.ones(40)}, "in x's dtype only"),
        ({"max_width": 39}, {}, "takes widths up to 39"),
    ],
)
def test_what_a_function_does_not_take_is_refused(declared, arguments, reason):
    with pytest.raises(normops.UnsupportedError, match=reason):
        normops.layer_norm(**{"x": X, **arguments}, backend=normops.backend(**declared)(textbook))


@pytest.mark.parametrize("name", ["arrays", "dtypes", "devices", "op", "direction"])
def test_a_bad_declaration_is_named(name):
    with pytest.raises(ValueError, match=f"{name} must be among"):
        normops.backend(**{name: "other"})


def test_optional_parameters_arrive_as_none():
    seen = []

    @normops.backend(optional=True)
    def kernel(x, gamma, beta, eps):
        seen.append((gamma, beta, eps))
        return x.copy()

    normops.layer_norm(X, eps=EPS, backend=kernel)
    assert seen == [(None, None, EPS)]


def test_a_function_for_another_operation_and_framework():
    torch = pytest.importorskip("torch")

    @normops.backend(arrays="torch", op="add_rms_norm")
    def kernel(x, residual, gamma, eps):
        return torch.rms_norm(x + residual, x.shape[-1:], gamma, eps), x + residual

    op = OPS["add_rms_norm", "forward"]
    results = call(op, operands_for(op), backend=kernel)
    assert all(type(result) is np.ndarray for result in results)
    assert grade(op, operands_for(op), results) != "wrong"


def test_a_function_without_a_backward_drops_no_gradient():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).requires_grad_()
    y = normops.layer_norm(x, backend=normops.backend()(textbook))
    with pytest.raises(normops.UnsupportedError, match="takes forward, not backward"):
        y.sum().backward()
