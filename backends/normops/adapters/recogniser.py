"""Finds which norm some code computes, from its results on a few small inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from normops.arrays import CODES
from normops.interface import Operands
from normops.operations import Op, find
from normops.peers import torch_steps

Call: TypeAlias = Callable[[Operands], Any]

SHAPES: list[tuple[int | None, tuple[int, ...]]] = [
    (None, (2, 3)),
    (1, (2, 3, 2)),
    (1, (2, 3)),
    (None, (6,)),
    (None, (2, 3, 2)),
    (1, (2, 3, 2, 1)),
]
"""Where a layer may expect its width, and the sizes of the other axes; the usual ones first."""


@dataclass(frozen=True)
class Match:
    op: Op
    misfit: float
    """How far y is from the operation's, as a share of its size."""
    places: tuple[int, ...]
    """Where the operation's results are among those that the code returns."""


def draw(
    roles: Collection[str],
    width: int,
    axis: int | None,
    others: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> Operands:
    """x and the operands that `roles` names. It uses none of the caller's random numbers."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    shape = [*others, width] if axis is None else [*others[:axis], width, *others[axis:]]
    # x has a mean, so that subtracting it shows.
    found = {"x": normal(*shape) + 1, "residual": normal(*shape)}
    found |= {"gamma": normal(width), "beta": normal(width)}
    each = shape[0], *[1] * (len(shape) - 2), shape[-1]
    found |= {"gate": 2 * normal(*shape), "scale": normal(*each) / 2, "shift": normal(*each)}
    found = {n: found[n].to(device, dtype) for n in found if n == "x" or n in roles}
    if "scale" in found and "shift" not in found:  # It is that of a quantized result.
        found["scale"] = torch.full([1] * len(shape), 1 / 16, dtype=torch.float32, device=device)
    return found


def results_of(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _values(operands: Operands, returned: Any) -> tuple[dict[int, Tensor], str, tuple[int, ...]]:
    """The results of x's shape in float64, by their places. Codes are multiplied by their scale.

    If there are codes, their type and the place of the scale, if it is returned, come too.
    """
    x, results = operands["x"], dict(enumerate(results_of(returned)))
    tensors = {place: each.detach() for place, each in results.items() if isinstance(each, Tensor)}
    found = {p: t.to("cpu", torch.float64) for p, t in tensors.items() if t.shape == x.shape}
    per_row = [p for p, t in tensors.items() if t.shape[:-1] == x.shape[:-1] and p not in found]
    for place in found:
        if (to := str(tensors[place].dtype).removeprefix("torch.")) in CODES:
            places = () if "scale" in operands else tuple(per_row[:1])
            scale = tensors[places[0]] if places else operands.get("scale", torch.ones(()))
            return found | {place: found[place] * scale.to("cpu", torch.float64)}, to, places
    return found, "", ()


def _candidates(operands: Operands, to: str) -> list[Op]:
    fused = "add_" * ("residual" in operands)
    if to:
        return [find(f"{fused}quantized_rms_norm").given(to=to, static="scale" in operands)]
    if "gate" in operands:
        return [find("gated_rms_norm").given(gate_first=first) for first in (False, True)]
    if "shift" in operands:
        return [find("modulated_layer_norm")]
    return [find(fused + name) for name in ("layer_norm", "rms_norm")]


def closest(operands: Operands, returned: Any, eps: float, axis: int | None) -> Match | None:
    """The operation that best explains what a call returned. None if nothing has x's shape."""
    results, to, of_scale = _values(operands, returned)
    wide = {name: tensor.detach().to("cpu", torch.float64) for name, tensor in operands.items()}
    total, fused = wide["x"] + wide.get("residual", 0), "residual" in operands
    places = sorted(results, key=lambda place: _distance(results[place], total))[:fused]
    found = []
    for op in _candidates(operands, to):
        if axis is not None and op.has_step:
            continue
        op = op.given(axis=axis)
        op = op.given(bias="beta" in operands) if "gamma" in operands else op.given(affine=False)
        for place in results.keys() - places:
            for form in _with_offsets(op, wide, results[place], eps):
                distance = _distance(results[place], formula(form, wide, eps))
                found.append(Match(form, distance, (place, *of_scale, *places)))
    return min(found, key=lambda match: match.misfit, default=None)


def _with_offsets(op: Op, operands: Operands, y: Tensor, eps: float) -> list[Op]:
    """The usual offsets, and any other that explains y all but exactly."""
    if "gamma" not in operands:
        return [op]
    plain = formula(op, operands, eps)
    xhat = formula(op.given(offset=1.0), operands, eps) - plain
    fitted = round(float(((y - plain) * xhat).sum() / xhat.square().sum()), 2)
    exact = abs(fitted) < 100 and _distance(y, plain + fitted * xhat) < 1e-5
    return [op.given(offset=offset) for offset in (0.0, 1.0, *[fitted] * exact)]


def formula(op: Op, operands: Operands, eps: float) -> Tensor:
    """y, from float64 operands. A beta is added even to an RMSNorm."""

    def norm(x: Tensor) -> Tensor:
        x = x.movedim(op.axis or -1, -1)
        deviation = x - x.mean(-1, keepdim=True) if op.centred else x
        y = deviation * (deviation.square().mean(-1, keepdim=True) + eps).rsqrt()
        if "gamma" in operands:
            y = y * (op.offset + operands["gamma"])
        return (y + operands.get("beta", 0)).movedim(-1, op.axis or -1)  # type: ignore[no-any-return]

    y: Tensor = torch_steps.around(op, operands, operands["x"] + operands.get("residual", 0), norm)
    return y


def misfit(op: Op, operands: Operands, y: Tensor, eps: float) -> float:
    """How far y is from the operation's. What beta adds does not count toward its size."""
    wide = {name: tensor.detach().to("cpu", torch.float64) for name, tensor in operands.items()}
    beta = formula(op, wide | {"x": torch.zeros_like(wide["x"])}, 1.0)
    return _distance(y.detach().to("cpu", torch.float64) - beta, formula(op, wide, eps) - beta)


def _distance(got: Tensor, expected: Tensor) -> float:
    share = float((got - expected).norm() / expected.norm())
    return share if math.isfinite(share) else math.inf


def measured_eps(call: Call, operands: Operands, match: Match) -> float:
    """The eps of code that cannot be given one. It shows once the variance is far smaller."""
    op, dtype = match.op, operands["x"].dtype
    for power in range(0, 5 if dtype == torch.float16 else 16, 2):
        small = dict(operands)
        for name in small.keys() & {"x", "residual", "beta", "shift"}:
            small[name] = small[name] * (name in ("x", "residual")) * 10.0**-power
        wide = {name: tensor.to("cpu", torch.float64) for name, tensor in small.items()}
        y = _values(small, call(small))[0][match.places[0]]
        if y.norm() < formula(op, wide, 0.0).norm() / 2:
            return _plainest(_eps_for(float(y.norm()), op, wide), torch.finfo(dtype).eps)
    return 0.0


def _eps_for(size: float, op: Op, operands: Operands) -> float:
    """By bisection of its logarithm: the eps for which y has this norm."""
    low, high = -40.0, 10.0
    for _ in range(45):
        middle = (low + high) / 2
        too_small = formula(op, operands, 10**middle).norm() > size
        low, high = (middle, high) if too_small else (low, middle)
    return float(10**low)


def _plainest(eps: float, precision: float) -> float:
    """The number that an author would have written, within the precision of the measurement."""
    machine = [torch.finfo(dtype).eps for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    candidates = [float(f"{eps:.0e}"), *machine, *(float(f"{eps:.{n}e}") for n in range(1, 7))]
    return next((c for c in candidates if abs(c - eps) <= 16 * precision * eps), eps)
