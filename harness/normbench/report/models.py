"""What `normbench model` answers: which norms, how accurate, and how fast in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from normbench.records.models import OWN_CODE, Gain, ModelRecord, NormGroup
from normbench.records.results import FAILED, GRADES, Finding, Row
from normbench.records.summary import counted, grouped, short_names, worst_layers
from normbench.report.document import Block, Cell, Group, Table, Text, duration, figure
from normbench.report.grades import LEGEND, grade_text, notes
from normbench.store import Run


def chapters(run: Run) -> dict[str, list[Block]]:
    assert run.model
    record, findings = run.model, run.checks.findings
    return {
        "Its norms": [*map(Text, record.notes), *_norms(record.groups)],
        "Accuracy": list(_accuracy(findings)),
        "Speed in place": [*_in_place(run.rows), _whole(record)],
    }


def _norms(groups: Sequence[NormGroup]) -> Iterator[Block]:
    for (phase, dtype), own in grouped(groups, lambda g: (g.phase, g.dtype)).items():
        rows = [
            [
                g.layer_class,
                g.op.replace(":", " ") or Cell("not swapped", "warning"),
                g.shape,
                str(g.calls),
                f"{g.share:.1%}",
            ]
            for g in own
        ]
        headers = "class", "form", "shape", "calls", "of the time"
        yield Table(f"Norms in {phase}" + f", {dtype}" * bool(dtype), headers, rows, range(3, 5))
    for cls, reason in dict.fromkeys((g.layer_class, g.reason) for g in groups if g.reason):
        yield Text(f"{cls} would not be swapped: {reason}.")


def _accuracy(findings: Sequence[Finding]) -> Iterator[Block]:
    if not findings:
        return
    rows: list[list[Cell | str]] = []
    for backend, own in grouped(worst_layers(findings), lambda f: f.backend).items():
        for number, f in enumerate(f for f in own if f.status != "unsupported"):
            rows.append(
                [
                    backend * (not number),
                    f.kind,
                    Cell(grade_text(f), f.grade or f.status, hint=f.detail),
                ]
            )
        rows.append([])
    yield Table(
        "The worst layers, on the model's own activations", ("code", "layer", "grade"), rows
    )
    yield Group([Text(LEGEND, "aside"), *notes(worst_layers(findings))])
    for backend, own in grouped(worst_layers(findings), lambda f: f.backend).items():
        if (worst := own[0]).grade != "tight" and worst.status != "unsupported":
            parts = {"found": worst.detail, "replay": worst.replay}
            lines = [
                Text(text, "command" * (label == "replay"), f"  {label + ':':8}")
                for label, text in parts.items()
                if text
            ]
            heading = f"{backend} on {worst.kind} ({worst.case})"
            yield Group(lines, heading, "fails" if worst.fails else "warning")


def _gain_text(gain: Gain | None, digits: int = 0) -> str:
    if gain is None:
        return ""
    value, low, high = (f"{n:.{digits}f}" if digits else figure(n) for n in vars(gain).values())
    return f"{value}x ({low}-{high})"


def _in_place(rows: Sequence[Row]) -> Iterator[Table]:
    short = short_names((row.backend for row in rows), 18)
    for phase, own in grouped(rows, lambda row: row.input.partition(":")[0]).items():
        lines: list[list[Cell | str]] = []
        for case in grouped(own, lambda row: row.case).values():
            for label, row in zip(
                [case[0].name, case[0].shape, *[""] * len(case)], case, strict=False
            ):
                time = duration(row.median_us) if row.median_us else Cell(row.status, row.status)
                gain = None
                if row.backend != OWN_CODE and row.speedup and row.speedup_low and row.speedup_high:
                    gain = Gain(row.speedup, row.speedup_low, row.speedup_high)
                mark = {"fastest": "* ", "tie": "= "}.get(row.place, "  ")
                lines.append([label, mark + short[row.backend], time, _gain_text(gain)])
            lines.append([])
        headers = "norm", "  code", "a call", "vs own code"
        caption = "* fastest; = tied. Brackets hold the 95% interval."
        yield Table(
            f"Between the model's other layers, in {phase}", headers, lines, range(2, 4), caption
        )


def _whole(record: ModelRecord) -> Table:
    short = short_names((each.backend for each in record.whole), 18)
    lines = [
        [
            each.phase * (each.backend == OWN_CODE),
            short[each.backend],
            duration(1e3 * each.median_ms),
            _gain_text(each.gain, 3),
            "" if each.output_change is None else f"{each.output_change:.1e}",
        ]
        for each in record.whole
    ]
    headers = "phase", "code", "time", "vs own code", "output change"
    return Table("The whole model", headers, lines, range(2, 5))


def verdict(run: Run) -> Iterator[Text]:
    assert run.model
    for backend, own in grouped(run.checks.findings, lambda f: f.backend).items():
        tally = Counter(f.grade or f.status for f in own)
        order = sorted(tally, key=lambda word: (*GRADES, word).index(word))
        text = ", ".join(f"{word} on {counted(tally[word], 'layer')}" for word in order)
        declined = next((f" ({f.detail})" for f in own if f.status == "unsupported"), "")
        yield Text(
            f"{text}{declined}.", "fails" * any(f.status in FAILED for f in own), f"{backend}: "
        )
    for phase, change in run.model.cast_change.items():
        dtype = run.environment.config.dtypes[0]
        yield Text(
            f"The cast to {dtype} changes the output of {phase} by {change:.2g} of its size."
        )
    for phase, contenders in grouped(run.model.whole, lambda each: each.phase).items():
        gains = [(e.norms_gain, e.gain, e.backend) for e in contenders if e.norms_gain and e.gain]
        if gains:
            norms, whole, backend = max(gains, key=lambda each: each[0].value)
            effect = f"{abs(whole.value - 1):.1%} {'faster' if whole.value > 1 else 'slower'}"
            effect = effect if whole.low > 1 or whole.high < 1 else "not measurably changed"
            text = f"In {phase}, {backend} runs the norms at {figure(norms.value)}x their speed"
            yield Text(f"{text}, and the whole model is {effect}.", "strong")
