"""The functions are differentiable on tensors. What they do not support raises."""

import pytest
from library_cases import EPS, FORWARD, call, grade, on, op_id, operands_for

import normops
from normops.ops import OPS

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad

every_op = pytest.mark.parametrize("op", FORWARD, ids=op_id)
own_backends = pytest.mark.parametrize("backend", [None, "numpy"])
LAYER_NORM, ADD_LAYER_NORM = OPS["layer_norm", "forward"], OPS["add_layer_norm", "forward"]


def leaves(op, *arguments, **options):
    tensors = on("torch", operands_for(op, *arguments, **options))
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


@every_op
@pytest.mark.parametrize("ndims", [1, 2])
def test_gradients_match_finite_differences(op, ndims):
    given = leaves(op, (2, 2, 3), "float64", ndims)

    def function(*tensors):
        return call(op, dict(zip(given, tensors, strict=True)), ndims=ndims, backend="numpy")

    assert torch.autograd.gradcheck(function, tuple(given.values()))


@every_op
@own_backends
def test_gradients_are_tight_at_a_large_offset(op, backend):
    given, backward = leaves(op), OPS[op.name, "backward"]
    given["x"].data += 1e5
    results = call(op, given, backend=backend)
    operands = operands_for(backward)
    incoming = [torch.from_numpy(operands[name]) for name in ("dy", "dresidual")[: len(results)]]
    torch.autograd.backward(results, incoming)
    operands["x"] = (results[1] if op.fused else given["x"]).detach().numpy()
    operands["gamma"] = given["gamma"].detach().numpy()
    gradients = tuple(given[name.removeprefix("d")].grad for name in backward.outputs)
    assert grade(backward, operands, gradients) == "tight"
    if op.fused:
        assert torch.equal(given["residual"].grad, given["x"].grad)
        assert given["residual"].grad.data_ptr() != given["x"].grad.data_ptr()


@pytest.mark.parametrize("learned", ADD_LAYER_NORM.inputs)
@pytest.mark.parametrize("used", [(0,), (0, 1)])
def test_any_one_operand_may_be_learned(learned, used):
    given = on("torch", operands_for(ADD_LAYER_NORM))
    given["beta"] = given["beta"].reshape(1, 1, -1)
    given[learned].requires_grad_()

    def gradient(backend):
        results = call(ADD_LAYER_NORM, given, backend=backend)
        return torch.autograd.grad(sum(results[i].sum() for i in used), given[learned])

    torch.testing.assert_close(gradient(None), gradient("torch"))


def test_only_the_sum_is_used():
    given = leaves(ADD_LAYER_NORM)
    call(ADD_LAYER_NORM, given)[1].sum().backward()
    assert given["x"].grad.eq(1).all()
    assert given["residual"].grad.eq(1).all()
    assert given["gamma"].grad is None


@pytest.mark.parametrize("gamma", [None, torch.ones(40, dtype=torch.float16)])
def test_dbeta_has_the_range_of_betas_dtype(gamma):
    x, beta = torch.randn(101, 40).half(), torch.zeros(40, requires_grad=True)
    normops.layer_norm(x, gamma, beta, backend="numpy").backward(torch.full_like(x, 1001))
    assert beta.grad.eq(101 * 1001).all()


@every_op
@pytest.mark.parametrize("ndims", [1, 2])
def test_an_empty_batch_has_zero_gradients(op, ndims):
    given = leaves(op, (0, 3, 40), ndims=ndims)
    call(op, given, ndims=ndims)[0].sum().backward()
    for tensor in given.values():
        assert torch.equal(tensor.grad, torch.zeros_like(tensor))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pooled_result_may_be_changed_in_place(dtype):
    given = leaves(LAYER_NORM, (1024, 512), dtype)
    gradients = [
        torch.autograd.grad(relu(*call(LAYER_NORM, given, backend="numpy")).sum(), given["x"])[0]
        for relu in (torch.relu, torch.relu_)
    ]
    assert torch.equal(*gradients)


def test_a_changed_input_is_noticed():
    x, gamma = torch.randn(3, 40), torch.ones(40, requires_grad=True)
    y = normops.layer_norm(x, gamma)
    normops.layer_norm(torch.randn(3, 40), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    from torch.utils.checkpoint import checkpoint

    x = torch.randn(3, 40, requires_grad=True)
    checkpoint(normops.layer_norm, x, use_reentrant=reentrant).exp().sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(normops.layer_norm(x).exp().sum(), x)[0])


@every_op
def test_a_second_derivative_raises(op):
    given = leaves(op)
    x = given["x"]
    (dx,) = torch.autograd.grad(call(op, given)[0].sum(), x, create_graph=True)
    with pytest.raises(normops.UnsupportedError, match="no second derivative"):
        (dx.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("backend", [None, "torch"])
def test_the_backward_functions_drop_no_gradient(backend):
    x = torch.randn(3, 40, requires_grad=True)
    dx, _ = normops.rms_norm_backward(torch.ones(3, 40), x, backend=backend)
    with pytest.raises(normops.UnsupportedError, match="no second derivative"):
        (dx + x).sum().backward()


def test_the_torch_backend_has_a_second_derivative():
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: normops.layer_norm(x, backend="torch"), x)


@own_backends
@pytest.mark.parametrize("dual", ADD_LAYER_NORM.inputs)
@pytest.mark.parametrize("grad", [False, True])
def test_forward_mode_raises(backend, dual, grad):
    given = leaves(ADD_LAYER_NORM)
    with torch.set_grad_enabled(grad), forward_ad.dual_level():
        for _ in range(2):
            call(ADD_LAYER_NORM, given, backend=backend)
        given[dual] = forward_ad.make_dual(given[dual], torch.ones_like(given[dual]))
        with pytest.raises(normops.UnsupportedError, match="no forward-mode derivative"):
            call(ADD_LAYER_NORM, given, backend=backend)


@own_backends
@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.functionalize,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
)
def test_function_transforms_raise(transform, backend):
    def function(x):
        return normops.layer_norm(x, eps=EPS, backend=backend)

    x = torch.randn(3, 40)
    for _ in range(2):
        function(x), function(x[0])
    with pytest.raises((RuntimeError, normops.UnsupportedError)):
        transform(function)(x)
    assert function(x).isfinite().all()
