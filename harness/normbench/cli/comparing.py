"""`normbench compare`."""

from __future__ import annotations

import math
from pathlib import Path

from normbench import comparison, store
from normbench.errors import UsageError
from normbench.show import changes
from normbench.show.document import markdown, print_document
from normbench.show.style import console


def compare(old: Path, new: Path, percent: float | None, as_markdown: bool) -> int:
    if percent is not None and not 0 <= percent < math.inf:
        raise UsageError(f"--fail-above takes a percentage of 0 or more; got {percent:g}")
    found = comparison.compare(store.load(old), store.load(new))
    document = changes.document(found, percent)
    if as_markdown:
        console().out(markdown(document))
    else:
        print_document(console(), document, changes.STYLES)
    return 0 if percent is None else found.gate(percent)
