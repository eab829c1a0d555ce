"""Finds which norm some code computes, from its results on a few small inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from normops.interface import Operands
from normops.operations import Op, find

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
    return {n: found[n].to(device, dtype) for n in found if n == "x" or n in roles}


def results_of(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def closest(operands: Operands, returned: Any, eps: float, axis: int | None) -> Match | None:
    """The operation that best explains what a call returned. None if nothing has x's shape."""
    results = {
        place: result.detach().to("cpu", torch.float64)
        for place, result in enumerate(results_of(returned))
        if isinstance(result, Tensor) and result.shape == operands["x"].shape
    }
    wide = {name: tensor.detach().to("cpu", torch.float64) for name, tensor in operands.items()}
    total, fused = wide["x"] + wide.get("residual", 0), "residual" in operands
    places = sorted(results, key=lambda place: _distance(results[place], total))[:fused]
    found = []
    for name in ("layer_norm", "rms_norm"):
        op = find("add_" * fused + name).given(axis=axis)
        op = op.given(bias="beta" in operands) if "gamma" in operands else op.given(affine=False)
        for place in results.keys() - places:
            for form in _with_offsets(op, wide, results[place], eps):
                distance = _distance(results[place], formula(form, wide, eps))
                found.append(Match(form, distance, (place, *places)))
    return min(found, key=lambda match: match.misfit, default=None)


def _with_offsets(op: Op, operands: Operands, y: Tensor, eps: float) -> list[Op]:
    """The usual offsets, and any other that explains y all but exactly."""
    if "gamma" not in operands:
        return [op]
    xhat, plain = _normalised(op, operands, eps), formula(op, operands, eps)
    fitted = round(float(((y - plain) * xhat).sum() / xhat.square().sum()), 2)
    exact = abs(fitted) < 100 and _distance(y, plain + fitted * xhat) < 1e-5
    return [op.given(offset=offset) for offset in (0.0, 1.0, *[fitted] * exact)]


def _normalised(op: Op, operands: Operands, eps: float) -> Tensor:
    axis, x = op.axis or -1, operands["x"] + operands.get("residual", 0)
    deviation = x - x.mean(axis, keepdim=True) if op.centred else x
    return deviation * (deviation.square().mean(axis, keepdim=True) + eps).rsqrt()  # type: ignore[no-any-return]


def formula(op: Op, operands: Operands, eps: float) -> Tensor:
    """y, from float64 operands. A beta is added even to an RMSNorm."""
    y = _normalised(op, operands, eps).movedim(op.axis or -1, -1)
    if "gamma" in operands:
        y = y * (op.offset + operands["gamma"])
    return (y + operands.get("beta", 0)).movedim(-1, op.axis or -1)  # type: ignore[no-any-return]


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
        for name in small.keys() - {"gamma"}:
            small[name] = small[name] * (name != "beta") * 10.0**-power
        wide = {name: tensor.to("cpu", torch.float64) for name, tensor in small.items()}
        y = results_of(call(small))[match.places[0]].detach().to("cpu", torch.float64)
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
