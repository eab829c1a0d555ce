"""A run stored in each released format still opens. Its files must never be edited."""

import csv
import math
import re
import shutil
from pathlib import Path

import pytest

from cli_support import read_rows
from normbench import store
from normbench.cases import input_files
from normbench.comparison.changes import compare
from normbench.errors import UsageError
from normbench.report import page as report
from normbench.timing.measurement import Entry
from stored_runs import finding, write_run


def test_a_reproducer_of_format_1():
    case = input_files.read(Path(__file__).with_name("format-1-reproducer.safetensors")).replay
    (step,) = case.steps
    assert (case.kind, case.shape, step.eps) == ("layouts", (1, 3, 2), 1e-5)
    assert step.operands["x"].steps == (78, 26, 1)


FORMAT_1 = Path(__file__).with_name("format-1")


def test_format_1():
    run = store.load(FORMAT_1)
    assert [row.status for row in run.rows] == ["ok", "ok", "ok", "wrong"]
    for records, name in [(run.rows, "results.csv"), (run.checks.findings, "checks.csv")]:
        for record, line in zip(records, read_rows(FORMAT_1 / name), strict=True):
            for column, cell in line.items():
                value = getattr(record, column)
                if isinstance(value, float):
                    assert value == float(cell)
                else:
                    assert ("" if value is None else str(value)) == cell
    assert [row.allocator for row in run.rows] == ["system"] * 3 + [""]
    assert b"wrong_when_wide" in report.page([run])
    assert len(compare(run, run).changes) == 3


def save_again(path, separator, encoding):
    """As a spreadsheet would: columns in another order, its own numbers, and an empty row."""

    def cell(text):
        if re.fullmatch(r"\d[\d.e+-]*", text) and separator != ",":
            return text.upper().replace(".", ",")
        return text.upper() if text in ("True", "False") else text

    rows = [{column: cell(text) for column, text in row.items()} for row in read_rows(path)]
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, sorted(rows[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows([*rows, {}])


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_format_1_opens_after_a_spreadsheet_saved_it(tmp_path, separator, encoding):
    folder, before = shutil.copytree(FORMAT_1, tmp_path / "run"), store.load(FORMAT_1)
    for name in ("results.csv", "checks.csv"):
        save_again(folder / name, separator, encoding)
    after = store.load(folder / "results.csv")
    assert (after.rows, after.checks) == (before.rows, before.checks)


def test_a_damaged_cell_of_format_1_is_named(tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "run") / "results.csv"
    path.write_text(path.read_text().replace(",1e-05,", ",tiny,", 1))
    with pytest.raises(UsageError, match=r"results.csv, row 2, is damaged: eps"):
        store.load(path)


def test_what_becomes_of_the_exports_does_not_matter(tmp_path):
    findings = [finding("=mine", fails=True, error_units=math.inf), finding("größe\udc80")]
    entries = {"=mine": Entry("crashed", 'one, "two"; three\n')}
    before = store.load(write_run(tmp_path, findings=findings, entries=entries))
    assert before.checks.findings == findings
    assert (before.rows[3].backend, before.rows[3].detail) == ("=mine", 'one, "two"; three\n')
    assert read_rows(tmp_path / "results.csv")[3]["backend"] == "'=mine"
    save_again(tmp_path / "results.csv", ";", "utf-16")
    (tmp_path / "checks.csv").unlink()
    assert store.load(tmp_path / "results.csv") == before


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "samples.jsonl",
            '"median_us":',
            '"median_us":-',
            "line 1, is damaged: results.0.median_us",
        ),
        ("samples.jsonl", '{"host"', '{host"', "line 1, is damaged"),
        ("checks.json", '"findings":[]', '"findings":[{}]', "is damaged: findings.0.backend"),
    ],
)
def test_a_damaged_record_is_named(tmp_path, name, old, new, message):
    path = write_run(tmp_path) / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        store.load(tmp_path)
