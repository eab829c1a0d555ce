"""`normbench report`."""

import base64
import io
import math
from dataclasses import asdict, replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from cli_support import normbench
from normbench import store
from normbench.cases.inputs import shape_text
from normbench.report import page as report
from normbench.report import sources, terminal
from normbench.report.document import Table
from normbench.report.plots import bandwidth, drawing
from normbench.timing.measurement import Entry
from stored_runs import HOSTILE, LARGE, MEDIUM, finding, invoke, workloads, write_run

WRONG = {"status": "wrong", "grade": "wrong", "error_units": math.inf, "fails": True}
WRONG |= {"cause": "The variance cancels.", "replay": "normbench check --kind offset"}


class Page(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.tags, self.pieces = [], []
        self.feed(content.decode())
        self.text = " ".join(" ".join(self.pieces).split())
        self.sections = [attributes["id"] for tag, attributes in self.tags if tag == "h2"]
        self.plots = [
            base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            for tag, attributes in self.tags
            if tag == "img"
        ]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.pieces.append(data)


def page_of(*folders):
    return Page(report.page([store.load(folder) for folder in folders]))


def panels_of(*folders):
    runs = [store.load(folder) for folder in folders]
    return bandwidth.panels(sources.timed(sources.named(runs)), drawing.colours(runs))


def drawn_texts(svg):
    """Matplotlib writes each text in a comment beside its outlines."""
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    comments = ElementTree.parse(io.BytesIO(svg), parser).iter(ElementTree.Comment)
    return [comment.text.strip() for comment in comments]


def test_the_page_has_every_part_in_order_and_needs_nothing_else(tmp_path):
    findings = [finding("mine"), finding("mine", "offset", **WRONG), finding("torch")]
    page = page_of(write_run(tmp_path, findings=findings))
    assert page.sections == [
        "verdict",
        "bandwidth-against-size",
        "speed-up",
        "speed-against-accuracy",
        "checks",
        "environment",
    ]
    for expected in [
        "mine is fastest in 3 of 3 cases",
        "FAILS on offset",
        "WRONG inf",
        WRONG["cause"],
        WRONG["replay"],
        "libtorch version 1.0",
    ]:
        assert expected in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    assert {"copy limit", "mine", "torch", "GB/s"} <= set(drawn_texts(page.plots[0]))
    assert "worst error in units" in drawn_texts(page.plots[1])


def test_the_heat_map_is_shaded_by_speed_up(tmp_path):
    page = page_of(write_run(tmp_path, workloads([LARGE])))
    looks = [
        a["class"].removesuffix(" figure")
        for tag, a in page.tags
        if tag == "td" and "heat" in a.get("class", "")
    ]
    assert looks == ["heat6 strong", "heat4", "heat1"]


def test_a_check_has_no_plots(tmp_path):
    folder = write_run(tmp_path, command="check", findings=[finding("mine")])
    page = page_of(folder)
    assert page.sections == ["verdict", "checks", "environment"]
    assert "tight on 3 cases" in page.text
    result = invoke("report", folder, "--out", tmp_path / "plot.svg")
    assert result.exit_code == 2
    assert "no case was timed" in result.stderr


def test_a_run_with_no_ok_row_says_why(tmp_path):
    unloaded = finding(
        "mine", "loading", op="", grade="", status="crashed", fails=True, cause="No."
    )
    entries = {"mine": Entry("crashed", "segmentation fault")}
    page = page_of(write_run(tmp_path, paces={}, entries=entries, findings=[unloaded]))
    assert "No case was timed." in page.text
    assert "crashed in 3 cases. On float32 1x1x768: segmentation fault" in page.text
    assert "mine does not load" in page.text
    assert not page.plots


def test_one_exact_case_without_a_baseline_is_plotted(tmp_path):
    page = page_of(write_run(tmp_path, workloads([MEDIUM]), paces={"mine": 2.0}, units=0.0))
    assert "only mine was timed" in page.text
    assert "1 MB" in drawn_texts(page.plots[0])
    assert "GB/s, geometric mean" in drawn_texts(page.plots[1])


def test_cpu_and_gpu_times_are_apart_and_labelled(tmp_path):
    cases = workloads() + workloads(device=["cuda"], mode=["graph"])
    titles = ["Acme 1 (cpu, 2 threads, warm)", "G9 (cuda, graph)"]
    folder = write_run(tmp_path, cases)
    assert [panel.title.split("\n")[1] for panel in panels_of(folder)] == titles
    assert all(f"over torch: {title}" in page_of(folder).text for title in titles)


def test_a_cluster_is_split_by_processor(tmp_path):
    folder = write_run(tmp_path, hosts={"a": "Acme 1", "b": "Acme 2", "c": "Acme 1"})
    assert [panel.title.split("\n")[1][:6] for panel in panels_of(folder)] == ["Acme 1", "Acme 2"]


def test_several_runs_are_told_apart_and_compared(tmp_path):
    old = write_run(tmp_path / "v1" / "run")
    new = write_run(tmp_path / "v2" / "run", slowed={"mine": 1.5}, sources={"mine": "edited"})
    assert [panel.title.split("\n")[1][:6] for panel in panels_of(old, new)] == ["v1/run", "v2/run"]
    page = page_of(old, new)
    assert "v2/run against v1/run 3 slower, 0 faster" in page.text
    assert sum(a.get("class") == "differs" for _, a in page.tags) == 2


def test_names_and_errors_stay_text(tmp_path):
    attack = '"><script>alert(1)</script>{{ 7 * 7 }}'
    names = {HOSTILE: 2.0, "_$\\x$": 3.0, "核": 3.0, "torch": 4.0}
    findings = [finding(HOSTILE, **WRONG | {"detail": attack, "case": attack})]
    entries = {"other": Entry("crashed", attack)}
    page = page_of(write_run(tmp_path, paces=names, findings=findings, entries=entries))
    assert HOSTILE.replace("\x1b", "?") in page.pieces
    assert attack in page.pieces
    assert attack in [attributes.get("title") for _, attributes in page.tags]
    assert "script" not in {tag for tag, _ in page.tags}
    assert all("_$\\x$" in drawn_texts(plot) for plot in page.plots)


def test_a_thousand_cases_make_a_small_page_that_lists_them_all(tmp_path):
    cases = workloads(
        [(1, 4**power, 768) for power in range(8)],
        op=["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"],
        direction=["forward", "backward"],
        dtype=["float64", "float32", "float16", "bfloat16"],
        layout=["contiguous", "sliced"],
        threads=[1, 2],
    )
    one = store.load(write_run(tmp_path, cases[:1], paces=dict.fromkeys("abcde", 2) | {"torch": 4}))
    rows = [
        replace(row, **asdict(case) | {"shape": shape_text(case.shape)})
        for case in cases
        for row in one.rows
    ]
    content = report.page([replace(one, rows=rows)])
    page = Page(content)
    assert len(content) < 3e6
    assert len(page.plots) <= bandwidth.MOST_PANELS + 2
    assert sum(tag == "td" and "title" in a for tag, a in page.tags) == 1024 * 6


def test_the_default_file_overwrites_nothing(tmp_path, monkeypatch):
    one, two = (write_run(tmp_path / name, command="check") for name in ("one", "two"))
    monkeypatch.chdir(one)
    assert invoke("report", one).stdout == f"Report: {one / 'report.html'}\n"
    assert invoke("report", one).stdout == f"Report: {one / 'report.html'}\n"
    own = (one / "report.html").read_bytes()
    assert invoke("report", one, two).stdout == "Report: report-2.html\n"
    assert (one / "report.html").read_bytes() == own
    (two / "report.html").write_text("my notes")
    assert invoke("report", two).stdout == f"Report: {two / 'report-2.html'}\n"
    assert (two / "report.html").read_text() == "my notes"


@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?xml"), ("PNG", b"\x89PNG")])
def test_out_saves_the_bandwidth_plot(tmp_path, suffix, start):
    out = tmp_path / "new" / f"plot.{suffix}"
    assert invoke("report", write_run(tmp_path / "run"), "--out", out).exit_code == 0
    assert out.read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("name", "message"), [("results.csv", "ends in .html"), ("results.csv/a.html", "cannot write")]
)
def test_an_unsuitable_out_is_refused(tmp_path, name, message):
    before = (write_run(tmp_path, paces={}) / "results.csv").read_bytes()
    result = invoke("report", tmp_path, "--out", tmp_path / name)
    assert result.exit_code == 2
    assert message in result.stderr
    assert (tmp_path / "results.csv").read_bytes() == before


def test_a_run_ends_with_the_page_that_report_would_write(tmp_path):
    options = ["--backend", "numpy", "--shape", "2x8", "--budget", 0.01, "--out", "run"]
    result = normbench("run", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].replace("\\", "/") == "Report: run/report.html"
    assert (tmp_path / "run/report.html").read_bytes() == report.page(
        [store.load(tmp_path / "run")]
    )


def test_a_narrow_terminal_wraps_between_words():
    rows = [["a_long_backend_name", "one_op two_op three_op four_op", "float32 float16"]]
    terminal.show(
        [Table("", ["backend", "ops", "dtypes"], rows)], file=(text := io.StringIO()), width=40
    )
    assert set(" ".join(rows[0]).split()) <= set(text.getvalue().split())
    assert max(map(len, text.getvalue().splitlines())) <= 40
