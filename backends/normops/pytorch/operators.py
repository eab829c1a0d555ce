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
from normops.operations import OPS, Op, unpack
from normops.pytorch import formulas, gradients, modes

Options = tuple[Any, ...]
_UNRECORDED = dispatch.Route(ordinary=True)


def call(
    op: Op, operands: Operands, eps: float, options: Options, backend: str | Backend | None
) -> Any:
    """The results as a list. `backend` is a name or None."""
    tensors = [operands.get(name) for name in op.inputs]
    return _OPERATORS[op.name, op.direction, "static" in op.form](*tensors, eps, *options, backend)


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
    x, form = operands["x"], arguments.in_form(op, options)
    given = {
        name: (tensor.shape, _name(tensor.dtype if tensor.is_floating_point() else torch.float64))
        for name, tensor in operands.items()
        if tensor is not None
    }
    normalised = x.shape[-form.ndims :] if form.axis is None else (x.shape[form.axis],)
    order, found = torch.contiguous_format if form.axis is None else torch.preserve_format, []
    for result in op.results:
        shape, name = form.result_like(result.name, given, normalised)
        dtype = getattr(torch, name)
        if result.like_x:
            found.append(torch.empty_like(x, dtype=dtype, memory_format=order, **where))
        else:
            found.append(x.new_empty(shape, dtype=dtype, **where))
    return found


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        if op.modulated and op.direction == "backward":  # Autograd may give dy itself as dshift.
            results = tuple(
                r.clone() if r.data_ptr() == operands["dy"].data_ptr() else r for r in results
            )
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
        gradients.remember(
            ctx, gradients.Call(op, options, backend, call), eps, operands, tuple(output)
        )

    def differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Array, ...]:
        return *gradients.compute(ctx, *incoming), *[None] * (len(op.keywords) + 2)

    ending = "_backward" * (op.direction == "backward") + "_static" * ("static" in op.form)
    name, schema = op.name + ending, _schema(op)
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


# A static scale is one more operand, and so makes an operator of its own.
_FORMS = dict.fromkeys(form for op in OPS.values() for form in (op, op.given(static=True)))
_OPERATORS = {(op.name, op.direction, "static" in op.form): _define(op) for op in _FORMS}
