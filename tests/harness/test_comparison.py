"""`normbench compare`, and the reading of stored runs."""

import csv
import json

import pytest
from markdown_it import MarkdownIt
from stored_runs import (
    COPY,
    HOSTILE,
    LARGE,
    MEDIUM,
    PACES,
    TINY,
    finding,
    invoke,
    workloads,
    write_run,
)

from normbench import drift, store
from normbench.comparison import compare
from normbench.show.document import Document, Section, markdown
from normbench.timing.measurement import Entry

EDITED = {"sources": {"mine": "edited"}}
ALONE = {"paces": {"mine": 2.0}}


@pytest.fixture
def pair(tmp_path):
    """Two runs' folders. `old` sets up both, and the keywords change the second."""

    def make(old=None, **new):
        both = old or {}
        return write_run(tmp_path / "old", **both), write_run(
            tmp_path / "new", **{"seed": 1} | both | new
        )

    return make


def compared(folders):
    return compare(*map(store.load, folders))


def verdicts(found, backend="mine"):
    return [change.verdict for change in found.changes if change.new.backend == backend]


def words(result):
    return " ".join(result.output.split())


def everything(factor):
    return dict.fromkeys([*PACES, COPY], factor)


def test_unchanged_code_is_the_same(pair):
    result = invoke("compare", *pair(noise=0.003), "--fail-above", 10)
    assert result.exit_code == 0
    assert "Pass" in result.stdout
    assert "0 slower, 0 faster" in words(result)
    assert "same" in result.stdout.partition("1x128x768")[2].partition("Change:")[0]


@pytest.mark.parametrize("drifted", [1.0, 0.7, 1.5])
@pytest.mark.parametrize(("factor", "verdict"), [(1.3, "slower"), (1, "same"), (0.7, "faster")])
def test_drift_of_the_whole_machine_is_taken_out(pair, drifted, factor, verdict):
    found = compared(pair(slowed=everything(drifted) | {"mine": drifted * factor}, **EDITED))
    assert verdicts(found) == [verdict] * 3
    assert found.fails(10) == (verdict == "slower")
    for change in found.changes:
        assert (
            change.shift.low < (factor if change.new.backend == "mine" else 1) < change.shift.high
        )


@pytest.mark.parametrize("runners", [{}, ALONE])
def test_a_slowdown_fails_only_above_the_threshold(pair, runners):
    folders = pair(runners, slowed={"mine": 1.3}, **EDITED)
    failed = invoke("compare", *folders, "--fail-above", 10)
    assert failed.exit_code == 1
    assert "FAIL: 3 results slower by more than 10%" in failed.stdout
    assert invoke("compare", *folders, "--fail-above", 40).exit_code == 0
    assert invoke("compare", *folders).exit_code == 0


@pytest.mark.parametrize(
    ("runners", "slowed"),
    [
        ({}, {"mine": 1.4, "torch": 1.4, "numpy": 1.4}),
        ({}, {"torch": 0.7, "numpy": 0.7}),
        (ALONE, {COPY: 0.6}),
        (ALONE, {"mine": 1.5, COPY: 1.3}),
        ({"paces": {"mine": 2.0, "torch": 4.0}, "cases": workloads([TINY])}, {"torch": 0.7}),
        ({"cases": workloads([MEDIUM, LARGE])}, {"mine": 1.4, COPY: 1.4}),
    ],
    ids=["arithmetic", "peers", "copy", "beyond the copy", "the one peer", "memory"],
)
def test_uneven_drift_is_no_slowdown(pair, runners, slowed):
    assert "slower" not in verdicts(compared(pair(runners, slowed=slowed, **EDITED)))


def test_a_slowdown_shows_through_drift_that_spares_the_copy(pair):
    found = compared(pair(slowed={"mine": 1.3 * 1.4, "torch": 1.4, "numpy": 1.4}, **EDITED))
    assert len(found.slower_than(10)) == 3


def test_the_copy_of_a_tiny_case_hides_nothing(pair):
    folders = pair({"cases": workloads([TINY])}, slowed={"mine": 1.3, COPY: 1.5}, **EDITED)
    assert [c.shift.controls for c in compared(folders).slower_than(10)] == [("torch", "numpy")]


@pytest.mark.parametrize("difference", ["sources", "versions"])
def test_only_other_unchanged_backends_are_controls(pair, difference):
    found = compared(pair({"cases": workloads([LARGE])}, **{difference: {"torch": "2"}}))
    assert {change.new.backend: change.shift.controls for change in found.changes} == {
        "mine": ("numpy", drift.COPY),
        "torch": ("mine", "numpy", drift.COPY),
        "numpy": ("mine", drift.COPY),
    }


def test_a_slowdown_that_the_source_hash_misses_is_caught(pair):
    slower = compared(pair(slowed={"mine": 1.3})).slower_than(10)
    assert {change.new.backend for change in slower} == {"mine"}


def test_noise_is_unclear_and_passes_even_at_zero(pair):
    cases = workloads([(1, rows, 768) for rows in range(1, 41)])
    folders = pair({"noise": 0.3, "cases": cases}, **EDITED)
    assert set(verdicts(compared(folders))) == {"unclear"}
    result = invoke("compare", *folders, "--fail-above", 0)
    assert result.exit_code == 0
    assert "neither shown nor ruled out in 120 results" in words(result)
    assert "only the slower and the faster are listed" in words(result)


def test_a_renamed_runner_matches(pair):
    folders = pair(hosts={"runner-2": "Acme 1"})
    assert len(compared(folders).changes) == 9
    assert "host names differ, but the hardware is the same" in words(invoke("compare", *folders))


@pytest.mark.parametrize(("factor", "status"), [(1.4, 0), (2.5, 1)])
def test_another_processor_needs_a_larger_change(pair, factor, status):
    folders = pair(ALONE, hosts={"other": "Acme 2"}, slowed={"mine": factor})
    result = invoke("compare", *folders, "--fail-above", 10)
    assert result.exit_code == status
    assert "The machines differ in 3 of 3 results" in words(result)
    assert "cpu Acme 1 Acme 2" in words(result)


def test_cluster_rows_are_judged_by_their_own_hosts(pair):
    hosts = {"a": "Acme 1", "b": "Acme 2"}
    found = compared(pair({"hosts": hosts}, hosts={"b": "Acme 2", "a": "Acme 1", "c": "Acme 1"}))
    alike = {change.new.shape: change.same_hardware for change in found.changes}
    assert alike == {"1x1x768": False, "1x128x768": False, "8x512x768": True}
    assert found.environment == [("host", "a, b", "a, b, c")]


@pytest.mark.parametrize("status", ["wrong", "crashed", "timeout", "unsupported", "unavailable"])
def test_a_row_that_is_no_longer_ok_fails(pair, status):
    old, new = pair(entries={"mine": Entry(status, "the reason")})
    result = invoke("compare", old, new, "--fail-above", 10)
    assert result.exit_code == 1
    assert "3 results no longer ok" in words(result)
    assert "the reason" in words(result)
    assert invoke("compare", new, old, "--fail-above", 10).exit_code == 0


def test_no_matching_case_fails_only_the_gate(pair):
    folders = pair(cases=workloads(threads=[4]))
    result = invoke("compare", *folders, "--fail-above", 10)
    assert result.exit_code == 1
    assert "no cases match" in result.stdout
    assert "4 threads" in result.stdout
    assert invoke("compare", *folders).exit_code == 0


def test_missing_cases_are_listed_and_pass(pair):
    folders = pair({"cases": workloads([TINY, MEDIUM])}, cases=workloads([MEDIUM, LARGE]))
    result = invoke("compare", *folders, "--fail-above", 10)
    assert result.exit_code == 0
    only_old, only_new = result.stdout.split("Only in the")[1:]
    assert "1x1x768" in only_old
    assert "8x512x768" in only_new


def test_accuracy_and_checks_are_compared(pair):
    before = {"findings": [finding("mine", "offset"), finding("torch")]}
    after = [finding("mine", "offset", grade="stable", error_units=90.0), finding("torch")]
    folders = pair(before, units=3.5, findings=after)
    found = compared(folders)
    assert (len(found.accuracy), len(found.findings), found.fails(10)) == (9, 1, False)
    shown = words(invoke("compare", *folders))
    assert "mine tight 1.0 tight 3.5" in shown
    assert "mine tight 1.0 stable 90.0 offset" in shown


def test_the_terminal_form_fits_and_keeps_names_as_text(pair):
    paces = {"[red]x[/]": 2.0, "a/" * 50 + "kernel.py:f": 3.0, "\x1b[2J": 4.0}
    shown = invoke("compare", *pair({"paces": paces}, slowed=dict.fromkeys(paces, 300))).stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert "[red]x[/]" in shown
    assert "\x1b" not in shown
    assert "…" not in shown


def test_markdown_keeps_names_and_errors_as_text(pair):
    detail = "first\n# second ~~x~~ <img src=x> https://example.org [a](b)"
    folders = pair(
        {"paces": {HOSTILE: 2.0, "torch": 4.0}}, entries={HOSTILE: Entry("wrong", detail)}
    )
    result = invoke("compare", *folders, "--markdown", "--fail-above", 10)
    assert result.exit_code == 1
    assert result.stdout.startswith("**FAIL")
    assert "@you" not in result.stdout
    assert "://" not in result.stdout
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(result.stdout)
    inline = [child for token in tokens[3:] for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    texts = [child.content.replace("\u2060", "") for child in inline]
    assert HOSTILE.replace("\x1b", "?") in texts
    assert any(text.endswith(detail.replace("\n", " ")) for text in texts)


def test_markdown_fits_a_comment():
    shown = markdown(Document([Section("title", ["head"], [["cell" * 9]] * 9000)], [], "verdict"))
    assert len(shown) < 65_536
    assert "left out for length" in shown


def save_again(path, cell=lambda column, text: text, encoding="utf-8", extra="", **dialect):
    """As a spreadsheet would, with its rows and columns in another order."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = [{c: cell(c, text) for c, text in row.items()} for row in csv.DictReader(file)]
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, sorted(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(reversed(rows))
        file.write(extra)


def spreadsheet_cell(column, text):
    if column == "eps":
        return f"{float(text):.2E}"
    return text.upper() if column == "fails" else text.removesuffix(".0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_saved_by_a_spreadsheet_read_the_same(tmp_path, encoding, newline):
    findings = [finding("=mine", fails=True), finding("größe")]
    entries = {"=mine": Entry("crashed", 'one, "two"; three'), "größe": Entry("unsupported")}
    before = store.load(write_run(tmp_path, findings=findings, entries=entries))
    for name in ("results.csv", "checks.csv"):
        blank = f",,,{newline}"
        save_again(tmp_path / name, spreadsheet_cell, encoding, blank, lineterminator=newline)
    assert b"1.00E-05" in (tmp_path / "results.csv").read_bytes()
    assert b"TRUE" in (tmp_path / "checks.csv").read_bytes()
    after = store.load(tmp_path / "results.csv")
    assert after.rows == before.rows[::-1]
    assert after.checks.findings == findings[::-1]
    assert len(compare(before, after).changes) == 9


def setting(column, value):
    return {"cell": lambda name, text: value if name == column else text}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"delimiter": ";", "cell": lambda _, t: t.replace(".", ",")}, "separated by semicolons"),
        ({"delimiter": "\t"}, "separated by tabs"),
        ({"encoding": "utf-16"}, "not UTF-8"),
        ({"extra": "x," * 99}, "cannot read"),
        ({"extra": "torch,torch"}, "row 11"),
        (setting("median_us", "1,5"), "row 2, column median_us"),
        (setting("median_us", ""), "times above zero"),
        (setting("copy_low_us", "0.00"), "must all be above zero"),
        (setting("speedup", "nan"), "must all be above zero"),
        (setting("gb_per_s", "-1"), "gb_per_s above zero"),
        (setting("status", "OK"), "'OK' is not a status"),
        (setting("grade", "fine"), "'fine' is not a grade"),
        (setting("backend", "mine"), "two rows for mine"),
    ],
)
def test_a_damaged_table_is_refused_with_its_cause(pair, damage, message):
    old, new = pair()
    save_again(new / "results.csv", **damage)
    result = invoke("compare", old, new)
    assert result.exit_code == 2
    assert message in result.stderr
    assert str(new) in result.stderr


@pytest.mark.parametrize("command", ["compare", "report"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99, "hosts": None}, "format version 99"),
        ({"hosts": {"box": {"machine": {}, "backends": {"mine": 1}}}}, "hosts.box.backends.mine"),
        ({"config": []}, "config is missing or of the wrong type"),
    ],
)
def test_a_newer_or_damaged_environment_is_refused(pair, command, change, message):
    old, new = pair()
    path = new / "environment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    result = invoke(command, old, new)
    assert result.exit_code == 2
    assert message in result.stderr


def test_bad_arguments_exit_with_2(pair, tmp_path):
    old, new = pair()
    for arguments, message in [
        ([old, tmp_path / "absent"], "there is no folder"),
        ([old, tmp_path], "has no environment.json"),
        ([old, new, "--fail-above", "-1"], "0 or more"),
        ([old, new, "--fail-above", "nan"], "0 or more"),
    ]:
        result = invoke("compare", *arguments)
        assert result.exit_code == 2
        assert message in result.stderr
