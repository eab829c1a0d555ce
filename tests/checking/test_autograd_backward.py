"""A function on torch tensors has its backward checked through autograd."""

import pytest

import normops
from check_support import findings_of, invoke
from normbench.testing import assert_correct

torch = pytest.importorskip("torch")
functional = torch.nn.functional
FEW = ["ordinary", "parameters", "empty"]


def on_tensors(op="rms_norm", **declared):
    return normops.backend(arrays="torch", op=op, **{"dtypes": "float32"} | declared)


def rms(x, gamma, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma


class Scaled(torch.autograd.Function):
    """The identity, with a gradient that is off by a factor."""

    @staticmethod
    def forward(ctx, tensor, factor):
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *operands):
        return rms(*operands)


@pytest.mark.parametrize("spoilt", ["x", "residual", "gamma", "beta"])
def test_a_wrong_gradient_of_any_operand_fails_by_default(spoilt):
    @on_tensors("add_layer_norm")
    def kernel(x, residual, gamma, beta, eps):
        given = {"x": x, "residual": residual, "gamma": gamma, "beta": beta}
        x, residual, gamma, beta = (
            Scaled.apply(t, 1.01) if n == spoilt else t for n, t in given.items()
        )
        total = x + residual
        return functional.layer_norm(total, x.shape[-1:], gamma, beta, eps), total

    output = "dx" if spoilt == "residual" else f"d{spoilt}"
    with pytest.raises(AssertionError, match=rf"add_layer_norm backward(?s:.*)found: {output}\["):
        assert_correct(kernel, kinds="ordinary")
    assert_correct(kernel, kinds="ordinary", directions="forward")


def test_the_path_without_gamma_is_differentiated_too():
    @on_tensors(optional=True)
    def kernel(x, gamma, eps):
        return rms(Scaled.apply(x, 2), 1, eps) if gamma is None else rms(x, gamma, eps)

    with pytest.raises(AssertionError, match=r"FAILS on parameters(?s:.*)no gamma"):
        assert_correct(kernel, kinds=FEW)


def test_a_right_function_passes_every_core_kind_both_ways():
    @on_tensors("add_layer_norm", dtypes="bfloat16", optional=True)
    def kernel(x, residual, gamma, beta, eps):
        total = x.float() + residual.float()
        gamma, beta = (p if p is None else p.float() for p in (gamma, beta))
        y = functional.layer_norm(total, x.shape[-1:], gamma, beta, eps)
        return y.to(x.dtype), total.to(x.dtype)

    found = findings_of(kernel, kinds="core", directions="both", strict=True)
    assert all(finding.cases for finding in found.values())
    assert ("backward", "gradient-sums") in found


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gamma, eps: rms(x, gamma, eps).detach(),
        lambda x, gamma, eps: torch.from_numpy(rms(x, gamma, eps).numpy()),
        lambda x, gamma, eps: ForwardOnly.apply(x, gamma, eps),
        lambda x, gamma, eps: (
            x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_().mul_(1) * gamma
        ),
    ],
    ids=["detached", "through NumPy", "no backward", "in place"],
)
def test_a_function_for_inference_passes_unless_its_backward_is_asked_for(function):
    found = findings_of(on_tensors()(function), kinds=FEW)
    assert [found[way, "ordinary"].status for way in ("forward", "backward")] == [
        "ok",
        "unsupported",
    ]
    with pytest.raises(AssertionError, match=r"incomplete.* of backward \(autograd gives no"):
        assert_correct(on_tensors()(function), kinds=FEW, directions=["forward", "backward"])


def test_an_early_return_without_rows_has_gradients_of_zero():
    kernel = on_tensors()(lambda x, *rest: rms(x, *rest) if x.numel() else torch.empty_like(x))
    assert findings_of(kernel, kinds=FEW)["backward", "empty"].grade == "tight"


def test_a_backward_that_raises_fails():
    kernel = on_tensors()(lambda x, gamma, eps: Scaled.apply(rms(x, gamma, eps), torch.ones(7)))
    with pytest.raises(AssertionError, match="crashed on ordinary"):
        assert_correct(kernel, kinds="ordinary")


def test_a_tensor_subclass_is_no_finished_result():
    class Later(torch.Tensor):
        pass

    kernel = on_tensors()(lambda x, gamma, eps: rms(x, gamma, eps).as_subclass(Later))
    with pytest.raises(AssertionError, match=r"y is not an array but a .*Later"):
        assert_correct(kernel, kinds="ordinary")


def test_the_commands_check_and_time_it(tmp_path):
    (tmp_path / "k.py").write_text(
        "import normops, torch\n"
        "@normops.backend(arrays='torch', op='rms_norm', dtypes='float32')\n"
        "def f(x, gamma, eps): return torch.rms_norm(x, x.shape[-1:], gamma, eps)\n"
    )
    done = invoke("check", "--backend=k.py:f", "--kind=eps", "--in-process", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("grade and worst error")) == (0, 2)
    options = "--direction=both", "--shape=4x32", "--budget=0.01"
    done = invoke("run", "--backend=k.py:f", *options, cwd=tmp_path)
    assert (done.returncode, "rms_norm forward+backward" in done.stdout) == (0, True)
