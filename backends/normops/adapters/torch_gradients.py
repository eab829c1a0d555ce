"""The backward of a forward function on torch tensors, as autograd computes it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from normops.adapters.declaration import Declaration, of_another_layer
from normops.arrays import Array
from normops.errors import UnsupportedError
from normops.interface import Operands
from normops.operations import Op
from normops.peers.torch_eager import gamma_or_neutral, leaf, step_operands

# What torch says of code that was written for inference alone.
_NO_DERIVATIVE = re.compile("not implemented|no autograd formula|modified by an inplace operation")


Forward: TypeAlias = Callable[[Operands], Any]


def bind_backward(
    function: Forward, op: Op, operands: Mapping[str, Array], declared: Declaration
) -> Callable[[], Any]:
    """Run the forward pass, and return the call that gives the results of `op`, its backward."""
    gradients = _bind(function, op, operands, gamma_or_neutral(op, operands), declared)
    if operands.get("gamma") is not None or not declared.optional or "gamma" not in op.inputs:
        return gradients
    # Autograd has no gradient for an absent gamma, so only dgamma comes from the call with ones.
    without_gamma = _bind(function, op, operands, None, declared)

    def both() -> Any:
        others, place = without_gamma(), op.outputs.index("dgamma")
        return *others[:place], gradients()[place], *others[place:]

    return both


def _bind(
    function: Forward, op: Op, operands: Mapping[str, Array], gamma: Array, declared: Declaration
) -> Callable[[], Any]:
    forward = declared.op_in("forward")

    def expendable(given: Operands) -> Operands:
        """A kernel in place must not spoil the backward's own operands, nor write to a leaf."""
        return given | {n: given[n].clone() for n in declared.overwrites if n in given}

    with torch.inference_mode(False), torch.enable_grad():
        given = _forward_operands(forward, operands, gamma)
        leaves = {name: leaf(tensor) for name, tensor in given.items() if tensor is not None}
        passed = expendable(given | leaves)
        untouched = [tensor.grad_fn for tensor in passed.values() if tensor is not None]
        try:
            returned = function(passed)
            function(of_another_layer(given | leaves))
        except Exception as error:
            function(expendable(given))  # If this fails too, that is the fault.
            raise _no_backward(f"it fails when its inputs require one ({error})") from error
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(results) != len(forward.outputs) or not all(isinstance(r, Tensor) for r in results):
        raise TypeError(f"the forward pass must return the tensors {', '.join(forward.outputs)}")
    if not results[0].requires_grad or results[0].grad_fn in filter(None, untouched):
        if operands["x"].numel():
            raise _no_backward("its result is not attached to its inputs")
        # Returning early without rows is fine, if one row has a gradient.
        present = {name: a for name, a in operands.items() if a is not None and name != "gamma"}
        rows = {name: a.new_ones([size or 1 for size in a.shape]) for name, a in present.items()}
        _bind(function, op, rows, gamma, declared)()
    upstream = operands["dy"], operands.get("dresidual")
    attached = [pair for pair in zip(results, upstream, strict=False) if pair[0].requires_grad]
    outputs, incoming = [r for r, _ in attached], [gradient for _, gradient in attached]
    inputs = list(leaves.values())

    calls = itertools.count()

    def gradients() -> Any:
        again = next(calls)
        try:
            found = torch.autograd.grad(outputs, inputs, incoming, True, materialize_grads=True)
        except Exception as error:
            if again:
                raise UnsupportedError(
                    f"its backward works only once ({error}), and timing repeats it on one graph"
                ) from error
            if isinstance(error, NotImplementedError) or _NO_DERIVATIVE.search(str(error)):
                raise _no_backward(str(error).partition("\n")[0]) from error
            raise
        return found

    return _with_one_dx(gradients) if op.fused else gradients


def _no_backward(cause: str) -> UnsupportedError:
    return UnsupportedError(f"autograd gives no gradient: {cause}")


def _forward_operands(op: Op, operands: Mapping[str, Array], gamma: Array) -> Operands:
    """Operands of the forward `op`, in order, for which exactly the backward's x is normalised."""
    if op.has_step:
        found = step_operands(op, operands, gamma)
        return {name: found[name] for name in op.inputs}
    normalised, data = operands["x"], operands["dy"].dtype
    found = {"x": normalised, "gamma": gamma}
    if op.fused:
        # A narrower x could not hold its part, so a wide residual takes all.
        moved = _odd_columns(normalised) | (normalised.dtype != data)
        found["x"] = normalised.masked_fill(moved, 0).to(data)
        found["residual"] = normalised.where(moved, 0)
    if op.centred:  # No gradient depends on beta, and one that does should show.
        found["beta"] = torch.full_like(gamma_or_neutral(op, operands), 0.25)
    return {name: found[name] for name in op.inputs}


def _odd_columns(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.shape[-1], device=tensor.device) % 2 == 1


def _with_one_dx(gradients: Callable[[], Any]) -> Callable[[], Any]:
    """x and the residual must get the same gradient. If they do not, dx holds half of each."""
    agree: bool | None = None

    def call() -> Any:
        nonlocal agree
        of_x, dx, *sums = gradients()
        if agree is None:  # Later calls are timed.
            agree = torch.allclose(of_x, dx.to(of_x.dtype), 0, 0, equal_nan=True)
        return dx if agree else of_x.where(_odd_columns(dx), dx), *sums

    return call
