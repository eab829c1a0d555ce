"""The functions are differentiable on tensors. So are their gradients."""

import pytest

import normops
from library_cases import EPS, FORWARD, PLAIN, call, grade, normal, on, op_id, operands_for
from normops.operations import OPS

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad

every_op = pytest.mark.parametrize("op", [op for op in FORWARD if op in PLAIN], ids=op_id)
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


@pytest.mark.parametrize("op", PLAIN, ids=op_id)
@pytest.mark.parametrize("ndims", [1, 2])
def test_every_mode_of_differentiation_matches_finite_differences(op, ndims):
    given = leaves(op, (2, 2, 3), "float64", ndims)
    given["gamma"] = given["gamma"].detach()[None].requires_grad_()

    def function(*tensors):
        return call(op, dict(zip(given, tensors, strict=True)), ndims=ndims, backend="numpy")

    torch.manual_seed(0)
    inputs, options = tuple(given.values()), {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("function", [normops.layer_norm, normops.rms_norm])
def test_a_second_derivative_without_gamma(function):
    x = torch.from_numpy(normal((2, 5), "float64")).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: function(x, backend="numpy"), x)


def test_a_gradient_that_will_be_differentiated_has_the_same_bits():
    given = leaves(LAYER_NORM)
    loss, inputs = call(LAYER_NORM, given)[0].sin().sum(), list(given.values())
    once, twice = (torch.autograd.grad(loss, inputs, None, True, keep) for keep in (False, True))
    torch.testing.assert_close(once, twice, rtol=0, atol=0)


def test_the_torch_backend_has_a_second_derivative():
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: normops.layer_norm(x, backend="torch"), x)


@pytest.mark.parametrize("dual", ADD_LAYER_NORM.inputs)
@pytest.mark.parametrize("grad", [False, True])
def test_forward_mode_follows_any_one_operand(dual, grad):
    given = leaves(ADD_LAYER_NORM)
    with torch.set_grad_enabled(grad), forward_ad.dual_level():
        for _ in range(2):
            call(ADD_LAYER_NORM, given)
        given[dual] = forward_ad.make_dual(given[dual], given[dual].detach().cos())
        x, residual, gamma, beta = given.values()
        results = call(ADD_LAYER_NORM, given)[0], torch.layer_norm(x + residual, (40,), gamma, beta)
        torch.testing.assert_close(*(forward_ad.unpack_dual(y).tangent for y in results))


@own_backends
@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.functionalize,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda x: f(x).sin().sum()),
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
)
def test_function_transforms(transform, backend):
    def function(x):
        return normops.layer_norm(x, [2.0] * 40, eps=EPS, backend=backend)

    x = torch.from_numpy(normal((3, 40)))
    for _ in range(2):
        function(x), function(x[0])
    expected = transform(lambda x: 2 * torch.layer_norm(x, (40,)))(x.double())
    torch.testing.assert_close(transform(function)(x), expected.float())


@pytest.mark.parametrize("op", OPS.values(), ids=op_id)
def test_transforms_are_tight_at_a_large_offset(op):
    operands = operands_for(op)
    operands["x"] += 1e5
    results = torch.func.functionalize(lambda given: call(op, given))(on("torch", operands))
    assert grade(op, operands, results) == "tight"


def test_arguments_are_checked_under_a_transform():
    x = torch.ones(3, 40)
    with pytest.raises(ValueError, match="gamma must have shape"):
        torch.vmap(lambda row: normops.layer_norm(row, torch.ones(1)))(x)
    with pytest.raises(normops.UnknownBackendError):
        torch.vmap(lambda row: normops.layer_norm(row, backend="nunba"))(x)


def test_a_changed_sum_is_noticed():
    y, total = call(ADD_LAYER_NORM, leaves(ADD_LAYER_NORM, ndims=2), ndims=2)
    total.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
