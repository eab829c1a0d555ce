"""Each operation as a torch operator, for torch.compile, torch.export, the tracers and modes.

An operator's dispatch costs more than a small kernel, so plain eager calls never come here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from normops import dispatch, registry
from normops.arrays import Array
from normops.arrays.torch_arrays import FRAMEWORK
from normops.dispatch import arguments
from normops.interface import Backend, Operands
from normops.operations import OPS, Dtype, Op, unpack
from normops.pytorch import formulas, gradients, modes

Options = tuple[Any, ...]
_UNRECORDED = dispatch.Route(ordinary=True)


def call(
    op: Op, operands: Operands, eps: float, options: Options, backend: str | Backend | None
) -> Any:
    """The results as a list. `backend` is a name or None."""
    tensors = [operands.get(name) for name in op.inputs]
    return _OPERATORS[op.name, op.direction](*tensors, eps, *options, backend)


def needs_formulas(operands: Operands) -> bool:
    """Transforms, and subclasses such as DTensor, have rules for torch's own operators only."""
    return modes.transformed(*operands.values()) or any(
        FRAMEWORK.is_opaque(a) and not (a.is_meta or isinstance(a, FakeTensor | FunctionalTensor))
        for a in operands.values()
    )


def by_formulas(
    op: Op, operands: Operands, eps: float, options: Options, backend: str | Backend | None
) -> list[Tensor]:
    if isinstance(backend, str):
        registry.get(backend)  # A wrong name is an error here too.
    return formulas.run(arguments.in_form(op, options), operands, eps)


def _schema(op: Op) -> str:
    tensors = [f"Tensor{'?' * (each.neutral is not None)} {each.name}" for each in op.operands]
    options = [f"{option.torch_type} {option.name}" for option in op.keywords]
    return f"({', '.join([*tensors, 'float eps', *options, 'str? backend'])}) -> Tensor[]"


def _unfilled(op: Op, operands: Operands, options: Options, **where: Any) -> list[Tensor]:
    """Tensors like the results. Sizes may be symbols here, so no `Problem` can describe them."""
    x, gamma = operands["x"], operands["gamma"]
    given = {option.name: value for option, value in zip(op.keywords, options, strict=True)}
    models = {operand.dtype: operands[operand.name] for operand in op.operands}
    models[Dtype.PARAMETER] = x if gamma is None else gamma
    axis, found = given["axis"], []
    for result in op.results:
        model = models[result.dtype]
        dtype = model.dtype if model.is_floating_point() else torch.float64
        if result.per_column:
            normalised = x.shape[-given["ndims"] :] if axis is None else (x.shape[axis],)
            shape = normalised if gamma is None else gamma.shape
            found.append(x.new_empty(shape, dtype=dtype, **where))
        else:
            order = torch.contiguous_format if axis is None else torch.preserve_format
            found.append(torch.empty_like(x, dtype=dtype, memory_format=order, **where))
    return found


def _with_strides_of(model: Tensor, result: Tensor) -> Tensor:
    """A compiled graph relies on the strides that were announced."""
    if result.stride() == model.stride():
        return result
    pairs = zip(result.shape, result.stride(), model.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in pairs):
        return result.as_strided(model.shape, model.stride()).detach()
    return torch.empty_like(model, device=result.device).copy_(result)


def _define(op: Op) -> Any:
    """The operator is a choice between the formulas and a second one, which runs the kernel."""
    count = len(op.inputs)

    def split(given: tuple[Any, ...]) -> tuple[Operands, float, Options, str | None]:
        eps, *options, backend = given[count:]
        return dict(zip(op.inputs, given, strict=False)), eps, tuple(options), backend

    def compute(*given: Any) -> list[Tensor]:
        operands, eps, options, backend = split(given)
        with torch.no_grad():
            results = unpack(dispatch.run(op, operands, eps, options, None, backend, _UNRECORDED))
        if all(result.is_contiguous() for result in (operands["x"], *results)):
            return list(results)
        models = _unfilled(op, operands, options, device="meta")
        return list(map(_with_strides_of, models, results))

    def describe(*given: Any) -> list[Tensor]:
        operands, _, options, _ = split(given)
        return _unfilled(op, operands, options)

    def choose(*given: Any) -> Any:
        operands = split(given)[0]
        return by_formulas(op, *split(given)) if needs_formulas(operands) else kernel(*given)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        operands, eps, options, backend = split(inputs)
        gradients.remember(ctx, gradients.Call(op, options, backend, call), eps, operands, output)

    def differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Array, ...]:
        return *gradients.compute(ctx, *incoming), *[None] * (len(op.keywords) + 2)

    name, schema = op.name + "_backward" * (op.direction == "backward"), _schema(op)
    kernel = torch.library.custom_op(
        f"normops::{name}_kernel", compute, mutates_args=(), schema=schema
    )
    kernel.register_fake(describe)
    kernel.register_autograd(differentiate, setup_context=remember)
    return composite(name, schema, choose)


def composite(name: str, schema: str, function: Any) -> Any:
    """Define the operator `normops::name` as a function of other operators."""
    qualified = f"normops::{name}"
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(qualified, ("CompositeImplicitAutograd", "FuncTorchBatched"), function)
    return getattr(torch.ops.normops, name).default


_OPERATORS = {key: _define(op) for key, op in OPS.items()}
