"""The command line's options. The commands themselves are imported when one is run."""

from __future__ import annotations

import signal
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from normbench import __version__
from normbench.cli import output
from normbench.errors import UsageError

app = typer.Typer(
    help="Is a normalization kernel right, and which one is fastest?\n\n"
    "Exit status: 0 all is well; 1 a backend was wrong, crashed or timed out, or a regression "
    "was found; 2 bad usage or input, or a check was incomplete; 3 a gate could not decide.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Texts = list[str] | None


def _option(flag: str, metavar: str, text: str) -> Any:
    return Option(flag, metavar=metavar, help=text, show_default=False)


Backends = Annotated[
    Texts,
    _option(
        "--backend", "B", "A registered name or path.py:name. Repeatable, as are the other axes."
    ),
]
Ops = Annotated[
    Texts,
    _option("--op", "OP", "layer_norm (default), rms_norm, add_layer_norm, add_rms_norm or all."),
]
Directions = Annotated[
    Texts,
    _option(
        "--direction",
        "D",
        "forward (default), backward, both or all. By default, check also takes the backward of a "
        "function on torch tensors.",
    ),
]
Dtypes = Annotated[Texts, _option("--dtype", "T", "float64, float32, float16, bfloat16 or all.")]
Devices = Annotated[Texts, _option("--device", "D", "cpu or cuda. Default: all that are there.")]
Kinds = Annotated[Texts, _option("--kind", "K", "A kind of check, core or extreme.")]
Input = Annotated[
    Texts,
    _option(
        "--input",
        "FILE",
        "Your activations (.npy, .npz, .safetensors), or a reproducer. Repeatable.",
    ),
]
Eps = Annotated[float | None, _option("--eps", "EPS", "Default: 1e-5.")]
Seed = Annotated[int | None, _option("--seed", "N", "Default: 0.")]
Threads = Annotated[list[int] | None, _option("--threads", "N", "CPU threads. Default: all cores.")]
Timeout = Annotated[
    float | None, _option("--timeout", "SECONDS", "For one call or round. Default: 60.")
]
Out = Annotated[
    Path | None, _option("--out", "DIR", "The folder to write. Default: a new one in results/.")
]
Strict = Annotated[
    bool, Option("--strict", help="Fail on extreme kinds and on coarse gradients too.")
]

FailAbove = Annotated[
    float | None,
    _option(
        "--fail-above",
        "PERCENT",
        "A gate: exit with 1 if a result is slower by more than this or became wrong, and with 3 "
        "if that cannot be told.",
    ),
]
Markdown = Annotated[bool, Option("--markdown", help="Print the comparison as Markdown.")]


def _finish(command: Callable[[], int | None]) -> NoReturn:
    """Run a command, and exit with its status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with output.guarded():
        try:
            status, problem = command() or 0, ""
        except UsageError as error:
            status, problem = 2, str(error)
        if problem := problem or output.loss():
            from normbench.show.style import console, text

            console(stderr=True).print(text(f"normbench: {problem}"), soft_wrap=True)
            status = status or 2
    raise typer.Exit(status)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"normbench {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _settings_among(parameters: dict[str, Any], *others: str) -> dict[str, Any]:
    """The options that were given, which are named after the keys of a config."""
    return {
        name: value
        for name, value in parameters.items()
        if name not in others and value is not None and value is not False
    }


@app.command("list")
def list_backends(backends: Backends = None) -> None:
    """Show the backends, and why any cannot run here."""
    from normbench.cli import listing

    _finish(lambda: listing.show(backends or []))


@app.command()
def check(
    backends: Backends = None,
    ops: Ops = None,
    directions: Directions = None,
    dtypes: Dtypes = None,
    devices: Devices = None,
    kinds: Kinds = None,
    strict: Strict = False,
    in_process: Annotated[
        bool, Option("--in-process", help="Use no worker: show tracebacks, and let a debugger in.")
    ] = False,
    input: Input = None,
    eps: Eps = None,
    seed: Seed = None,
    threads: Threads = None,
    timeout: Timeout = None,
    out: Out = None,
) -> None:
    """Grade backends on the documented examples and hard inputs."""
    options = _settings_among(dict(locals()), "in_process", "out")
    from normbench.cli import checking

    _finish(lambda: checking.check(options, out, in_process))


@app.command()
def run(
    config: Annotated[
        str | None,
        _option(
            "--config", "NAME|FILE", "quick (default), models, scaling, peers, gpu or a TOML file."
        ),
    ] = None,
    shapes: Annotated[Texts, _option("--shape", "8x512x768", "Time this shape.")] = None,
    backends: Backends = None,
    baseline: Annotated[
        Texts, _option("--baseline", "B", "Default: torch, else numpy. Of several, the fastest.")
    ] = None,
    ops: Ops = None,
    directions: Directions = None,
    dtypes: Dtypes = None,
    devices: Devices = None,
    modes: Annotated[
        Texts,
        _option("--mode", "M", "warm (default), cold, out or system; on a GPU, events or graph."),
    ] = None,
    layouts: Annotated[
        Texts,
        _option("--layout", "L", "contiguous (default), sliced, stepped, transposed or swapped."),
    ] = None,
    kinds: Kinds = None,
    strict: Strict = False,
    input: Input = None,
    eps: Eps = None,
    seed: Seed = None,
    threads: Threads = None,
    timeout: Timeout = None,
    budget: Annotated[
        float | None, _option("--budget", "SECONDS", "Of rounds for one case. Default: 10.")
    ] = None,
    against: Annotated[
        str | None,
        _option("--against", "REVISION", "Also time each backend file as git has it there."),
    ] = None,
    fail_above: FailAbove = None,
    markdown: Markdown = False,
    out: Out = None,
    resume: Annotated[
        bool, Option("--resume", help="Finish the run in --out, or the latest in results/.")
    ] = False,
    cluster: Annotated[
        str | None,
        _option("--cluster", "ADDRESS", "Spread the cases over this Dask scheduler's workers."),
    ] = None,
) -> None:
    """Time the backends that are right, over a sweep of shapes."""
    options = _settings_among(dict(locals()), "config", "out", "resume", "cluster", "markdown")
    from normbench.cli import sweeping

    _finish(lambda: sweeping.run(config, options, out, resume, cluster, markdown))


@app.command()
def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="The earlier run's folder.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The later run's folder.")],
    fail_above: FailAbove = None,
    markdown: Markdown = False,
) -> None:
    """Show what changed between two runs, less the machine's drift."""
    from normbench.cli import comparing

    _finish(lambda: comparing.compare(old, new, fail_above, markdown))


@app.command()
def report(
    folders: Annotated[
        list[Path], Argument(metavar="DIR...", help="Folders of runs or checks to show together.")
    ],
    out: Annotated[
        Path | None,
        _option(
            "--out",
            "FILE",
            "An .html file, or .svg or .png for the bandwidth plot alone. Default: report.html "
            "in DIR, or here for several; a number is added if that name is taken.",
        ),
    ] = None,
) -> None:
    """Write an HTML page with the verdict, plots and checks."""
    from normbench.cli import reporting

    _finish(lambda: reporting.write(folders, out))
