"""`normbench compare`, and the reading of stored runs."""

import json
import re

import pytest
from markdown_it import MarkdownIt

from normbench import store
from normbench.comparison.changes import compare
from normbench.report import markdown
from normbench.report.document import Table, Text
from normbench.timing.measurement import Entry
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
    assert found.gate(10) == (verdict == "slower")
    for change in found.judged:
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


@pytest.mark.parametrize("slowed", [{COPY: 0.6}, {"mine": 1.5, COPY: 1.5}])
def test_without_a_control_the_clock_and_the_copy_must_agree(pair, slowed):
    result = invoke("compare", *pair(ALONE, slowed=slowed, **EDITED), "--fail-above", 10)
    assert result.exit_code == 3
    assert "such as --backend torch" in words(result)


@pytest.mark.parametrize("factor", [1, 1.3])
@pytest.mark.parametrize(
    "drifted",
    [
        {"torch": 1.4, "numpy": 1.4, "mine": 1.12},
        {COPY: 1.4, "mine": 1.25},
        {COPY: 0.7, "mine": 0.79},
    ],
)
def test_a_backend_drifts_as_the_control_or_the_copy_that_it_is_nearer(pair, drifted, factor):
    """`mine` lies two thirds of the way from torch to the copy, and numpy beyond torch."""
    slowed = drifted | {"mine": factor * drifted["mine"]}
    found = compared(pair({"cases": workloads([LARGE])}, slowed=slowed, **EDITED))
    assert [change.shift.value for change in found.judged] == pytest.approx([factor, 1], rel=0.03)
    assert (found.gate(10), verdicts(found, "torch")) == (factor > 1, ["control"])


def test_the_interval_holds_the_true_change_19_times_in_20(tmp_path):
    many = workloads([(8, rows, 768) for rows in range(400, 600)])
    old = write_run(tmp_path / "old", many)
    new = write_run(tmp_path / "new", many, slowed={"mine": 1.2}, seed=1, **EDITED)
    shifts = [c.shift for c in compared([old, new]).changes if c.new.backend == "mine"]
    assert sum(shift.low < 1.2 < shift.high for shift in shifts) >= 190
    assert max(shift.high / shift.low for shift in shifts) < 1.1


@pytest.mark.parametrize("difference", ["sources", "versions"])
def test_a_changed_backend_is_no_control(pair, difference):
    changes = {"sources": {"mine": "2"}, "versions": {}}
    changes[difference] |= {"torch": "2"}
    assert {change.control for change in compared(pair(**changes)).changes} == {"numpy"}


def test_a_slowdown_that_the_source_hash_misses_is_caught(pair):
    slower = compared(pair(slowed={"mine": 1.3})).slower_than(10)
    assert {change.new.backend for change in slower} == {"mine"}


def test_noise_is_undecided_with_its_remedy(pair):
    cases = workloads([(1, rows, 768) for rows in range(1, 41)])
    result = invoke("compare", *pair({"noise": 0.3, "cases": cases}, **EDITED), "--fail-above", 10)
    assert (result.exit_code, "Pass" in result.stdout) == (3, False)
    assert re.search(r"UNDECIDED: .* neither shown nor ruled out .* raise --budget", words(result))
    assert "only the slower and the faster are listed" in words(result)


def test_a_renamed_runner_matches(pair):
    folders = pair(hosts={"runner-2": "Acme 1"})
    assert len(compared(folders).changes) == 9
    assert "host names differ, but the hardware is the same" in words(invoke("compare", *folders))


@pytest.mark.parametrize(
    ("unlike", "said"),
    [
        ({"hosts": {"other": "Acme 2"}}, "The machines differ in 6 results"),
        ({"allocator": "system"}, "memory on different terms in 6 results"),
    ],
)
@pytest.mark.parametrize("factor", [1, 2.5])
def test_runs_on_unlike_terms_are_undecided(pair, unlike, said, factor):
    result = invoke("compare", *pair(slowed={"mine": factor}, **unlike), "--fail-above", 10)
    assert (result.exit_code, said in words(result)) == (3, True)


def test_cluster_rows_are_judged_by_their_own_hosts(pair):
    hosts = {"a": "Acme 1", "b": "Acme 2"}
    found = compared(pair({"hosts": hosts}, hosts={"b": "Acme 2", "a": "Acme 1", "c": "Acme 1"}))
    alike = {change.new.shape: not change.obstacle for change in found.changes}
    assert alike == {"1x1x768": False, "1x128x768": False, "8x512x768": True}
    assert found.environment == [("host", "a, b", "a, b, c")]


@pytest.mark.parametrize("status", ["wrong", "crashed", "timeout", "unsupported", "unavailable"])
def test_a_row_that_is_no_longer_ok_fails(pair, status):
    old, new = pair(entries={"mine": Entry(status, "the reason")})
    result = invoke("compare", old, new, "--fail-above", 10)
    assert result.exit_code == 1
    assert "3 results no longer ok" in words(result)
    assert "the reason" in words(result)
    assert invoke("compare", new, old, "--fail-above", 10).exit_code == 3


def test_no_matching_case_stops_only_the_gate(pair):
    folders = pair(cases=workloads(threads=[4]))
    result = invoke("compare", *folders, "--fail-above", 10)
    assert result.exit_code == 3
    assert "18 results had no time to be compared with" in words(result)
    assert "4 threads" in result.stdout
    assert invoke("compare", *folders).exit_code == 0


def test_missing_cases_are_listed_and_are_no_pass(pair):
    folders = pair({"cases": workloads([TINY, MEDIUM])}, cases=workloads([MEDIUM, LARGE]))
    result = invoke("compare", *folders, "--fail-above", 10)
    assert result.exit_code == 3
    only_old, only_new = result.stdout.split("Only in the")[1:]
    assert "1x1x768" in only_old
    assert "8x512x768" in only_new


def test_a_renamed_kernel_is_no_pass(pair):
    folders = pair(paces={"renamed": 2.0, "torch": 4.0, "numpy": 10.0})
    result = invoke("compare", *folders, "--fail-above", 10)
    assert (result.exit_code, "under the same names" in words(result)) == (3, True)


@pytest.mark.parametrize(
    ("now", "status"),
    [({"status": "wrong", "fails": True}, 1), ({"status": "incomplete", "cases": 0}, 3)],
)
def test_a_kind_that_is_no_longer_passed_stops_the_gate(pair, now, status):
    folders = pair({"findings": [finding("mine", "eps")]}, findings=[finding("mine", "eps", **now)])
    assert invoke("compare", *folders, "--fail-above", 10).exit_code == status


def test_accuracy_and_checks_are_compared(pair):
    before = {"findings": [finding("mine", "offset"), finding("torch")]}
    after = [finding("mine", "offset", grade="stable", error_units=90.0), finding("torch")]
    folders = pair(before, units=3.5, findings=after)
    found = compared(folders)
    assert (len(found.accuracy), len(found.findings), found.gate(10)) == (9, 1, 0)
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
    shown = markdown.render(Text("verdict"), [], [Table("title", ["head"], [["cell" * 9]] * 9000)])
    assert len(shown) < 65_536
    assert "left out for length" in shown


@pytest.mark.parametrize("command", ["compare", "report"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99, "hosts": None}, "format version 99"),
        ({"hosts": {"box": {"machine": {}, "backends": {"mine": 1}}}}, "hosts.box.backends.mine"),
        ({"config": []}, "config: Input should be a valid dict"),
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
