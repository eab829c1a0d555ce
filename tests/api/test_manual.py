"""The manual's Python examples run as they are written."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)


def test_the_python_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(examples("python.md")[0], cell := {"__name__": "__main__"})
    assert (cell["timed"].ok, "numba" in capsys.readouterr().out) == (True, True)
