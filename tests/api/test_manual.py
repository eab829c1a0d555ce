"""The manual's Python examples run as they are written."""

import re
from pathlib import Path

import normops
from normbench.testing import assert_correct

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)


def test_the_python_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(examples("python.md")[0], cell := {"__name__": "__main__"})
    assert (cell["timed"].ok, "numba" in capsys.readouterr().out) == (True, True)


def test_the_backend_class_of_the_design_page():
    exec(examples("design.md")[0], cell := {"normops": normops})
    findings = assert_correct(cell["Mine"], dtypes="float32", kinds="core").findings
    assert "gamma-offset" in {finding.kind for finding in findings if finding.cases}
