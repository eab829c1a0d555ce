"""Properties that are reported, not required: the same bits again, and in any batch."""

from __future__ import annotations

from normbench.corpus.kinds import Maker
from normbench.worker.process import Worker
from normbench.worker.stage import all_same

_ROWS, _WIDTH = 300, 1000
_BATCHES = [slice(0, 1), slice(1, 8), slice(8, 71), slice(71, _ROWS)]


def observe(worker: Worker, make: Maker) -> tuple[bool, bool]:
    """Whether the backend is repeatable, and whether it is batch-invariant. Raises Failure."""
    whole = make.call(make.ordinary(1, _ROWS, _WIDTH))
    batches = [whole.part((slice(None), rows, slice(None))) for rows in _BATCHES]
    results = worker.ask("execute", [whole] * 4 + batches, make.device, False).results
    first, again, parts = results[0], results[1:4], results[4:]
    if not first or getattr(first[0], "shape", None) != whole.x.shape:
        return False, False
    cut = [[first[0][:, rows]] for rows in _BATCHES]
    return all_same([first] * 3, again), all_same(cut, [part[:1] for part in parts])
