"""Properties of a kernel as a whole: how it rounds, and whether its bits are always the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from normbench.cases.corpus.kinds import VECTOR_WIDTH, Case, CaseMaker
from normbench.cases.inputs import Inputs, Placed
from normbench.cases.values import cast, laid_out
from normbench.oracle import bias
from normbench.oracle.formulas import as_rows, expect
from normbench.records.results import ROUNDED_SUM, ROUNDED_XHAT, UNROUNDED_SUM, UNROUNDED_XHAT
from normbench.workers.buffers import all_same
from normbench.workers.messages import Results
from normbench.workers.process import Worker
from normops.operations import PARAMETERS

_ROWS, _WIDTH = 300, 1000
_CLEARLY = 0.85
_BATCHES = [slice(0, 1), slice(1, 8), slice(8, 71), slice(71, _ROWS)]


def bias_cases(make: CaseMaker) -> Iterator[Case]:
    """Random rows: shorter than a vector, with a tail, and of whole vectors."""
    if make.op.quantized:  # `bias.measure` has nothing to say of codes.
        return
    for rows, width in [(200, 7), (64, 100), (40, 1024)]:
        yield make.sized("normal values", 1, rows, width)
    if make.half:  # Each of these may have a conversion of its own.
        yield make.sized("wide rows", 1, bias.LEAST_ROWS, 8192)
        operands = make.ordinary(1, 64, VECTOR_WIDTH)
        wider = {n: Placed.of(cast(a, "float32")) for n, a in operands.items() if n in PARAMETERS}
        yield make.case("mixed dtypes", make.call(operands, None, **wider))
        yield make.case("stepped x", make.call(operands, x=laid_out(operands["x"], "stepped")))


def rounding_cases(make: CaseMaker) -> Iterator[tuple[Case, Callable[[Inputs, Results], str]]]:
    """Cases that show where a forward rounds, each with the function that reads its results."""
    shape = (1, 16, VECTOR_WIDTH)
    if make.op.has_step:
        return
    if "residual" in make.op.inputs:
        step = make.call(make.ordinary(*shape), residual=np.full(shape, 50))
        yield make.case("a sum that rounds", step), _sum_convention
    if make.half and not make.backward and "gamma" in make.op.inputs:
        yield make.of("no shift", make.normal(*shape), beta=np.zeros(shape[-1])), _xhat_convention


@np.errstate(all="ignore")
def _sum_convention(step: Inputs, results: Results) -> str:
    """Which form of the sum a kernel normalises."""
    y, errors = as_rows(results[0]).astype(np.float64), {}
    for name, round_sum in [(ROUNDED_SUM, True), (UNROUNDED_SUM, False)]:
        answers = [e for e in expect(step.op, step.arrays, step.eps, round_sum) if e.output == "y"]
        errors[name] = sum((np.abs(y[e.place] - e.value) / e.unit).sum() for e in answers)
    return _clearly_least(errors)


@np.errstate(all="ignore")
def _xhat_convention(step: Inputs, results: Results) -> str:
    """Whether a kernel rounds xhat to 16 bits before it applies gamma."""
    rows = {name: array for name, array in step.arrays.items() if name not in PARAMETERS}
    xhat = np.concatenate([e.value for e in expect(step.op, rows, step.eps) if e.output == "y"])
    scale = step.arrays["gamma"].astype(np.float64) + step.op.offset
    y, rounded = as_rows(results[0]).astype(np.float64), cast(xhat, step.dtype).astype(np.float64)
    forms = {ROUNDED_XHAT: rounded, UNROUNDED_XHAT: xhat}
    return _clearly_least({name: np.abs(y - form * scale).sum() for name, form in forms.items()})


def _clearly_least(errors: dict[str, float]) -> str:
    clear = min(errors.values()) < _CLEARLY * max(errors.values())
    return min(errors, key=errors.__getitem__) * bool(clear)


def batch_case(make: CaseMaker) -> Case:
    """With `axis`, the batch is the first axis, and a few rows lie side by side in each entry."""
    leading = (1, _ROWS) if make.op.axis is None else (_ROWS, 3)
    return make.sized("a whole batch", *leading, _WIDTH)


def observe(worker: Worker, whole: Inputs, device: str) -> tuple[bool, bool]:
    """Whether the backend is repeatable, and whether it is batch-invariant. Raises Failure."""
    along, every = whole.x.shape.index(_ROWS), (slice(None),) * 3
    places = [(*every[:along], rows, *every[along + 1 :]) for rows in _BATCHES]
    batches = list(map(whole.part, places))
    results = worker.ask("execute", [whole] * 4 + batches, device, False).results
    first, again, parts = results[0], results[1:4], results[4:]
    if not first or getattr(first[0], "shape", None) != whole.x.shape:
        return False, False
    cut = [[first[0][place]] for place in places]
    return all_same([first] * 3, again), all_same(cut, [part[:1] for part in parts])
