"""Finds a class's operation and conventions, as the keywords that would declare them.

Only a plain refusal or a well-known habit counts as a convention. Anything else that is amiss is
left for the checks to find.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from normops.adapters import recogniser
from normops.adapters.class_calls import FURTHER, PROBE_WIDTH, Callee
from normops.adapters.recogniser import Match, results_of
from normops.arrays.torch_arrays import TORCH_DTYPES
from normops.interface import Operands
from normops.operations import PARAMETERS, Op, find

_EPS = 1e-5
_CLOSE = 0.05
"""A faulty norm, such as one that divides by d - 1, is still this close to the right one."""


@dataclass
class Conventions:
    keywords: dict[str, Any]
    places: tuple[int, ...]
    """Where the operation's results are among those that the class returns."""
    rank: int | None
    """The number of axes that x must have, if it is fixed."""
    notes: list[str] = field(default_factory=list)


@dataclass
class _Probe:
    """One kind of input that the class takes."""

    callee: Callee
    further: set[str]
    width: int
    axis: int | None
    others: tuple[int, ...]
    dtype: torch.dtype
    device: str
    eps: float = _EPS

    def draw(self, dtype: torch.dtype | None = None) -> Operands:
        roles = self.callee.roles - {*FURTHER} | self.further
        return recogniser.draw(
            roles, self.width, self.axis, self.others, dtype or self.dtype, self.device
        )

    def call(self, operands: Operands) -> list[Any]:
        """On copies, which it may spoil."""
        return self.call_on({name: tensor.clone() for name, tensor in operands.items()})

    def call_on(self, operands: Operands) -> list[Any]:
        return results_of(self.callee.bind(operands, self.eps, self.width)())

    def match(self, dtype: torch.dtype | None = None) -> Match | None:
        operands = self.draw(dtype)
        return recogniser.closest(operands, self.call(operands), self.eps, self.axis)


def find_conventions(callee: Callee, wanted: Op | None, given: Mapping[str, Any]) -> Conventions:
    """`wanted` is the operation that the user names, and `given` what else is declared."""
    probe, match = _recognise(callee, wanted, given)
    op, notes = wanted or match.op, []
    if "gamma" not in callee.roles:
        op = op.given(affine=False)
    elif "beta" not in callee.roles:
        op = op.given(bias=False)
    elif not op.centred:
        notes.append("Its bias is held at zero, since RMSNorm has none.")
    if "residual" in callee.roles and not (op.fused or op.gated or op.modulated):
        notes.append(f"It also takes a residual, which only --op add_{op.label} checks.")
    keywords: dict[str, Any] = {"devices": _devices(probe), "eps": given.get("eps")}
    if "eps" not in callee.roles and keywords["eps"] is None and match.misfit <= _CLOSE:
        keywords["eps"] = probe.eps = recogniser.measured_eps(probe.call, probe.draw(), match)
    if "dtypes" not in given:
        refused = dict(_refused_dtypes(probe))
        keywords["dtypes"] = [name for name in TORCH_DTYPES if name not in refused]
        notes += [f"It is not given {name}: it {why}." for name, why in refused.items()]
    if op.fused and not wanted and _widens_the_sum(probe, match):
        op = op.given(residual="float32")
    keywords |= {"op": op.label, "overwrites": _overwritten(probe, match)}
    keywords |= {"mixed": _takes_mixed_dtypes(probe, match), "strided": _takes_strides(probe)}

    habits = [
        *[f"has a fixed eps of {probe.eps:g}"] * ("eps" not in callee.roles),
        *(f"works in place on {name}" for name in keywords["overwrites"]),
    ]
    seen = f"Recognised as {op.label}"
    if wanted:
        differs = match.misfit <= _CLOSE and match.op.label != op.given(residual=None).label
        seen = f"Checked as {op.label}" + f", though it looks like {match.op.label}" * differs
    notes.insert(0, seen + f"; it {' and '.join(habits)}" * bool(habits) + ".")
    any_rank = (probe.axis, probe.others) == recogniser.SHAPES[0]
    return Conventions(keywords, match.places, None if any_rank else len(probe.others) + 1, notes)


def _recognise(callee: Callee, wanted: Op | None, given: Mapping[str, Any]) -> tuple[_Probe, Match]:
    """The first input on which the class computes a norm. If one is `wanted`, any result does."""
    further = {*FURTHER} & (
        {*wanted.inputs} if wanted else callee.required | callee.roles & {"gate"}
    )
    for name in sorted((further - callee.roles) | (callee.required - further)):
        raise callee.refusal(
            f"takes {'no' if name in further else 'a'} {name}, unlike the operation"
        )
    multiple = given.get("width_multiple", 1)
    widths = dict.fromkeys(-(-width // multiple) * multiple for width in (PROBE_WIDTH, 1024))
    cause, fallback = "", None
    for probe in (
        _Probe(callee, further, min(width, given.get("max_width") or width), *shape, dtype, device)
        for device in ("cuda", "cpu")[not torch.cuda.is_available() :]
        for width in widths
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
        for shape in recogniser.SHAPES
        if not wanted or wanted.axis == shape[0]
    ):
        try:
            match = probe.match()
        except Exception as error:
            cause = cause or f"fails on a small input: {type(error).__name__}: {error}"
            continue
        if match and match.misfit <= _CLOSE:
            return probe, match
        fallback = fallback or (match and (probe, match))
    if wanted and fallback:
        return fallback[0], Match(wanted, fallback[1].misfit, tuple(range(len(wanted.outputs))))
    if fallback:
        cause = (
            f"is not recognised: it is {fallback[1].misfit:.0%} from the closest operation, "
            f"{fallback[1].op.label}. If it is meant to be one, say which with --op"
        )
    raise callee.refusal(cause or "returns no tensor of its input's shape")


def _devices(probe: _Probe) -> tuple[str, ...]:
    """Without a GPU it is named too, so that a run can say why it was left out."""
    if probe.device == "cpu":
        return ("cpu",) if torch.cuda.is_available() else ("cpu", "cuda")
    try:
        probe.call({name: tensor.cpu() for name, tensor in probe.draw().items()})
    except Exception:
        return ("cuda",)
    return "cpu", "cuda"


def _refused_dtypes(probe: _Probe) -> Iterator[tuple[str, str]]:
    for name, dtype in TORCH_DTYPES.items():
        try:
            match = probe.match(dtype)
        except Exception as error:
            yield name, f"raises {type(error).__name__}"
        else:
            if name == "float64" and match and match.op.quantized:
                yield name, "may well compute in float32, which its codes do not show"
            elif name == "float64" and match and 1e-10 < match.misfit < 1e-6:
                yield name, "computes in float32"


def _widens_the_sum(probe: _Probe, match: Match) -> bool:
    with contextlib.suppress(Exception):
        return bool(probe.call(probe.draw(torch.float16))[match.places[-1]].dtype == torch.float32)
    return False


def _takes_mixed_dtypes(probe: _Probe, match: Match) -> bool:
    """Not if it refuses them, or if its result takes gamma's dtype, as torch's promotion has it."""
    pairs = [
        (torch.float16, torch.float32),
        (probe.dtype, torch.float64),
        (probe.dtype, torch.half),
    ]
    for data, other in pairs:
        operands = probe.draw(data)
        operands |= {
            name: operands[name].to(other) for name in match.op.parameters if name in operands
        }
        try:
            if probe.call(operands)[match.places[0]].dtype != data and not match.op.quantized:
                return False
        except Exception:
            return False
    return True


def _takes_strides(probe: _Probe) -> bool:
    """The rows have no gaps, or a kernel that gives its result x's strides would overrun it."""
    operands = probe.draw()
    for name, tensor in operands.items():
        if name in PARAMETERS:
            view = torch.stack([tensor, tensor], -1)[..., 0]
        else:
            view = tensor.transpose(0, -1).contiguous().transpose(0, -1)
        try:
            probe.call_on({n: t.clone() for n, t in operands.items()} | {name: view})
        except Exception:
            return False
    return True


def _overwritten(probe: _Probe, match: Match) -> tuple[str, ...]:
    """The operands that come back as results. To spoil any other is a fault."""
    before = probe.draw()
    given = {name: tensor.clone() for name, tensor in before.items()}
    results = probe.call_on(given)
    returned = [results[place] for place in match.places]
    before["dy"] = before["x"].flip(-1)
    given["dy"] = before["dy"].clone()
    with contextlib.suppress(Exception), torch.enable_grad():  # It may have no backward.
        leaves = {n: t.clone().requires_grad_() for n, t in before.items() if n != "dy"}
        results = probe.call(leaves)
        upstream = [torch.zeros_like(result) for result in results]
        upstream[match.places[0]] = given["dy"]
        with torch.no_grad():  # Only the node of an autograd.Function has `apply`.
            returned += results_of(results[match.places[0]].grad_fn.apply(*upstream))
    places = {result.data_ptr() for result in returned if isinstance(result, torch.Tensor)}
    return tuple(
        name
        for name, tensor in given.items()
        if tensor.data_ptr() in places and not torch.equal(tensor, before[name])
    )


def named_op(op: str, given: Mapping[str, Any]) -> Op | None:
    """The operation that the class's own declaration names, or else the command."""
    return find(given.get("op", op)) if op or "op" in given else None
