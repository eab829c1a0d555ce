"""The command line's options. The commands themselves are imported when one is run."""

import signal
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from normbench.cli import output
from normbench.errors import UsageError
from normbench.version import __version__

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


def _option(usage: str, *text: str) -> Any:
    """`usage` is the flag, and after a space what it takes."""
    flag, _, takes = usage.partition(" ")
    return Option(None, flag, metavar=takes or None, help=" ".join(text), show_default=False)


BACKEND = _option(
    "--backend B", "A registered name, path.py:name or module:name. Repeatable, as are all axes."
)
PARAM = _option("--param NAME=V1,V2", "Make a backend of each value: a keyword, or a C macro.")
OP = _option(
    "--op OP",
    "layer_norm (default), rms_norm, add_layer_norm, add_rms_norm or all. A form follows a colon,",
    "as in rms_norm:offset=1, layer_norm:axis=1 or add_rms_norm:residual=float32.",
)
DIRECTION = _option(
    "--direction D",
    "forward (default), backward, both or all. By default, check also takes the backward of a",
    "function on torch tensors.",
)
DTYPE = _option("--dtype T", "float64, float32, float16, bfloat16 or all.")
DEVICE = _option("--device D", "cpu or cuda. Default: all that are there.")
KIND = _option("--kind K", "A kind of check, core or extreme.")
STRICT = _option("--strict", "Fail on extreme kinds and on coarse gradients too.")
INPUT = _option(
    "--input FILE", "Activations (.npy, .npz, .safetensors) or reproducers. Repeatable."
)
EPS, SEED = _option("--eps EPS", "Default: 1e-5."), _option("--seed N", "Default: 0.")
THREADS = _option("--threads N", "CPU threads. Default: all cores.")
TIMEOUT = _option("--timeout SECONDS", "For one call or round. Default: 60.")
OUT = _option("--out DIR", "The folder to write. Default: a new one in results/.")
IN_PROCESS = _option("--in-process", "Use no worker: show tracebacks, and let a debugger in.")
CONFIG = _option(
    "--config NAME|FILE", "quick (default), models, scaling, peers, gpu or a TOML file."
)
SHAPE = _option("--shape 8x512x768", "Time this shape.")
BASELINE = _option("--baseline B", "Default: torch, else numpy. Of several, the fastest.")
MODE = _option("--mode M", "warm (default), cold, out or system; on a GPU, events or graph.")
LAYOUT = _option("--layout L", "contiguous (default), sliced, stepped, transposed or swapped.")
BUDGET = _option("--budget SECONDS", "Of rounds for one case. Default: 10.")
AGAINST = _option("--against REVISION", "Also time each backend file as git has it there.")
FAIL_ABOVE = _option(
    "--fail-above PERCENT",
    "A gate: exit with 1 if a result is slower by more than this or became wrong, and with 3 if",
    "that cannot be told.",
)
MARKDOWN = _option("--markdown", "Print the comparison as Markdown.")
RESUME = _option("--resume", "Finish the run in --out, or the latest in results/.")
CLUSTER = _option("--cluster ADDRESS", "Spread the cases over this Dask scheduler's workers.")
MODEL_BACKEND = _option("--backend B", "Repeatable. Default: numba, as patch swaps it in.")
MODEL_DTYPE = _option("--dtype T", "Cast the model to this dtype.")
MODEL_BUDGET = _option("--budget SECONDS", "Of rounds for one phase. Default: 10.")
_MODEL = "A Hugging Face name or folder, or path.py:function that returns (model, inputs)."
REPORT_FILE = _option(
    "--out FILE",
    "An .html file, or .svg or .png for the bandwidth plot alone. Default: report.html in DIR, or",
    "here for several; a number is added if that name is taken.",
)


def _finish(command: str, parameters: dict[str, Any]) -> NoReturn:
    """Call that function of `commands` with the options that were given, and exit."""
    from normbench.cli import commands

    given = {name: v for name, v in parameters.items() if v is not None and v is not False}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with output.guarded():
        try:
            status, problem = getattr(commands, command)(**given), ""
        except UsageError as error:
            status, problem = 2, str(error)
        if problem := problem or output.loss():
            commands.complain(f"normbench: {problem}")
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


@app.command("list")
def list_backends(backends: Texts = BACKEND) -> None:
    """Show the backends, and why any cannot run here."""
    _finish("list_backends", locals())


@app.command()
def check(
    backends: Texts = BACKEND,
    params: Texts = PARAM,
    ops: Texts = OP,
    directions: Texts = DIRECTION,
    dtypes: Texts = DTYPE,
    devices: Texts = DEVICE,
    kinds: Texts = KIND,
    strict: bool = STRICT,
    in_process: bool = IN_PROCESS,
    input: Texts = INPUT,
    eps: float | None = EPS,
    seed: int | None = SEED,
    threads: list[int] | None = THREADS,
    timeout: float | None = TIMEOUT,
    out: Path | None = OUT,
) -> None:
    """Grade backends on the documented examples and hard inputs."""
    _finish("check", locals())


@app.command()
def run(
    config: str | None = CONFIG,
    shapes: Texts = SHAPE,
    backends: Texts = BACKEND,
    params: Texts = PARAM,
    baseline: Texts = BASELINE,
    ops: Texts = OP,
    directions: Texts = DIRECTION,
    dtypes: Texts = DTYPE,
    devices: Texts = DEVICE,
    modes: Texts = MODE,
    layouts: Texts = LAYOUT,
    kinds: Texts = KIND,
    strict: bool = STRICT,
    input: Texts = INPUT,
    eps: float | None = EPS,
    seed: int | None = SEED,
    threads: list[int] | None = THREADS,
    timeout: float | None = TIMEOUT,
    budget: float | None = BUDGET,
    against: str | None = AGAINST,
    fail_above: float | None = FAIL_ABOVE,
    as_markdown: bool = MARKDOWN,
    out: Path | None = OUT,
    resume: bool = RESUME,
    cluster: str | None = CLUSTER,
) -> None:
    """Time the backends that are right, over a sweep of shapes."""
    _finish("run", locals())


@app.command()
def model(
    source: Annotated[str, Argument(metavar="MODEL", help=_MODEL)],
    backends: Texts = MODEL_BACKEND,
    params: Texts = PARAM,
    dtype: str | None = MODEL_DTYPE,
    seed: int | None = SEED,
    threads: list[int] | None = THREADS,
    budget: float | None = MODEL_BUDGET,
    out: Path | None = OUT,
) -> None:
    """Find a model's norms, grade them, and time backends in their place."""
    _finish("model", locals())


@app.command()
def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="The earlier run's folder.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The later run's folder.")],
    percent: float | None = FAIL_ABOVE,
    as_markdown: bool = MARKDOWN,
) -> None:
    """Show what changed between two runs, less the machine's drift."""
    _finish("compare", locals())


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs or checks to show.")],
    out: Path | None = REPORT_FILE,
) -> None:
    """Write an HTML page with the verdict, plots and checks."""
    _finish("report", locals())
