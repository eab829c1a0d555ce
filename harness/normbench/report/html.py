"""Shows a document as HTML that needs no network and runs no script."""

from __future__ import annotations

import base64
from collections.abc import Sequence

import jinja2

from normbench.report.document import Block, printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(str(__package__), "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_TEMPLATES.filters |= {
    "kind": lambda block: type(block).__name__,
    "base64": lambda content: base64.b64encode(content).decode(),
}


def fragment(blocks: Sequence[Block]) -> str:
    """For a notebook. Its styles reach nothing else on the page."""
    return whole("", blocks)


def whole(title: str, blocks: Sequence[Block]) -> str:
    return _TEMPLATES.get_template("page.html").render(title=title, blocks=blocks)
