"""Names the keyword of `normops.backend` that would make a failure a declared convention."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator

from normbench.cases.corpus import Case, variants
from normbench.checking import mistakes, step_mistakes
from normbench.checking.runner import Runner
from normbench.checking.trial import Trial

_POWERS = [1 << power for power in range(18)]
_LEAST_LIMIT = 64
"""A kernel that fails on fewer rows or columns than this has a fault, not a limit."""


def advice(case: Case, trial: Trial, cause: str, runner: Runner) -> str:
    """A sentence, or nothing."""
    keyword = next(_conventions(case, trial, cause), None)
    if not keyword and trial.status != "timeout":
        keyword = next(_limits(case, runner), None)
    return f"If that is by design, declare `{keyword}`." if keyword else ""


def _conventions(case: Case, trial: Trial, cause: str) -> Iterator[str]:
    op, detail = case.steps[0].op, trial.detail
    if mistakes.FROM_ONE in cause:
        yield f"offset={op.offset + 1}"
    if step_mistakes.GATE_FIRST in cause:
        yield "gate_first=True"
    if "q has dtype int8" in detail:
        yield 'to="int8"'
    if mistakes.NO_BETA in cause or (op.centred and re.search(r"2 results, not 3", detail)):
        yield "bias=False"
    if fixed := re.search(r"eps is fixed at (\S+)\.", cause):
        yield f"eps={fixed[1]}"
    if trial.symptom == "inputs-intact" and "neighbours" not in detail:
        names = [f'"{name}"' for name in op.inputs if name in detail.split()]
        yield f"overwrites=({', '.join(names)}{',' * (len(names) == 1)})"
    counts = re.search(r"returned (\d+) results, not (\d+)", detail)
    if counts and op.direction == "forward" and int(counts[1]) > int(counts[2]):
        yield "saves=True"
    if "sum has dtype float32" in detail and case.steps[0].dtype.endswith("16"):
        yield 'residual="float32"'
    if "y has dtype" in detail and case.kind == "mixed-dtypes":
        yield "mixed=False"
    if "has the precision of float32, not of float64" in cause:
        yield 'dtypes=["float32", "float16", "bfloat16"]'


def _limits(case: Case, runner: Runner) -> Iterator[str]:
    """A limit is named only if the case lies outside it, and passes once it is brought inside."""
    rows, width = math.prod(case.shape[:-1]), case.shape[-1]
    multiple = _width_multiple(runner)
    if width % multiple and runner.passes(variants.with_width(case, width + -width % multiple)):
        yield f"width_multiple={multiple}"
    for name, size, limit, cut in [
        ("max_rows", rows, _most_rows, variants.with_fewer_rows),
        ("max_width", width, _most_width, variants.with_width),
    ]:
        most = limit(runner) if size > _LEAST_LIMIT and not runner.interpreted else None
        if most and size > most and runner.passes(cut(case, most)):
            yield f"{name}={most}"


@functools.lru_cache(maxsize=64)
def _width_multiple(runner: Runner) -> int:
    """The least power of two at three times which it passes; 1 if there is none."""
    if runner.on_ordinary(8, 3 * 256) != "ok":
        return 1
    return next(m for m in _POWERS if m == 256 or runner.on_ordinary(8, 3 * m) == "ok")


@functools.lru_cache(maxsize=64)
def _most_rows(runner: Runner) -> int | None:
    width = max(16, _width_multiple(runner), runner.limits.width_multiple)
    return _limit(lambda rows: runner.on_ordinary(rows, width) == "ok")


@functools.lru_cache(maxsize=64)
def _most_width(runner: Runner) -> int | None:
    return _limit(lambda width: runner.on_ordinary(2, width) == "ok")


def _limit(passes: Callable[[int], bool]) -> int | None:
    """The largest size that passes, if that is a power of two or one less."""
    sizes = [size for size in _POWERS if size >= _LEAST_LIMIT]
    failing = next((size for size in sizes if not passes(size)), _LEAST_LIMIT)
    if failing == _LEAST_LIMIT:
        return None
    if passes(failing - 1):
        return failing - 1
    return None if passes(failing // 2 + failing // 8) else failing // 2
