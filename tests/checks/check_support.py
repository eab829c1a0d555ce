"""Runs the checks in this process."""

from dataclasses import replace

import numpy as np

from normbench import corpus
from normbench.checking import Examiner, Syllabus
from normbench.worker.process import Worker


@np.errstate(all="ignore")
def examine(backend, kinds, dtypes, seed=0, properties=False):
    """The checks of a backend on all its operations. `kinds` are names or Kinds."""
    worker = Worker(backend, None)
    found = worker.describe()
    subjects = [("cpu", op, d, t) for op in found.ops for d in found.directions for t in dtypes]
    if isinstance(kinds[0], str):
        kinds = corpus.select(tuple(kinds))
    syllabus = Syllabus(subjects, kinds, seed=seed, properties=properties)
    return Examiner({"it": worker}, {"it": found}, syllabus, reproduce=False).run()


def failures(checks):
    return [
        f"{f.op} {f.direction} {f.kind}: {f.case}: {f.detail}" for f in checks.findings if f.cause
    ]


def altered(kind, **changes):
    """A kind, with these changes to each of its cases."""
    return replace(kind, make=lambda maker: (replace(c, **changes) for c in kind.make(maker)))
