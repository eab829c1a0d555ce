"""The named, seeded cases that `check` runs, grouped by the kind of fault they expose."""

from normbench.cases.corpus.catalogue import KINDS, cases, select
from normbench.cases.corpus.kinds import Case, Kind

__all__ = ["KINDS", "Case", "Kind", "cases", "select"]
