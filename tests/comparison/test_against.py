"""`normbench run --against`: a backend beside its earlier revision, and the gate on that."""

import subprocess

import pytest

from cli_support import normbench, read_rows

KERNEL = """
import time
import numpy as np
import normops
{imports}

@normops.backend(dtypes="float32", strided=False, mixed=False, max_width=64)
def fn(x, gamma, beta, eps):
    time.sleep({pause} * (x.shape == (3, 24)))
    deviation = x - x.mean(-1, keepdims=True)
    variance = {variance}
    return (deviation / np.sqrt(variance + eps) * gamma + beta).astype(x.dtype)
"""
RIGHT = "(deviation * deviation).mean(-1, keepdims=True)"
ONE_PASS = "np.abs((x * x).mean(-1, keepdims=True) - x.mean(-1, keepdims=True) ** 2)"


def kernel(pause=0.002, variance=RIGHT, imports=""):
    return KERNEL.format(pause=pause, variance=variance, imports=imports)


def git(folder, *arguments):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.check_output(["git", *author, *arguments], cwd=folder, text=True)


@pytest.fixture
def repository(tmp_path):
    """Commits the `old` files, and then writes the `new` ones."""
    root = tmp_path / "a repository"

    def write(files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)

    def make(old, new):
        write(old | {".gitignore": "__pycache__\n"})
        for command in [("init", "-q"), ("add", "."), ("commit", "-qm", "Old")]:
            git(root, *command)
        write(new)
        return root

    return make


def gate(root, *options, backend="k.py:fn", percent=50, env=None):
    arguments = f"--backend={backend}", "--shape=3x24", "--budget=0.5", "--out=../out"
    done = normbench(
        "run", *arguments, "--against=HEAD", f"--fail-above={percent}", *options, cwd=root, env=env
    )
    return done.returncode, " ".join(done.stdout.split()), done


def test_an_edit_that_costs_nothing_passes_and_the_tree_is_untouched(repository):
    root = repository({"k.py": kernel()}, {"k.py": kernel() + "# Edited.\n", "staged": "a"})
    git(root, "add", "staged")
    before = git(root, "status", "--porcelain"), (root / ".git/index").read_bytes()
    status, printed, done = gate(root)
    assert (status, "Pass: nothing is slower by more than 50%" in printed) == (0, True)
    assert (git(root, "status", "--porcelain"), (root / ".git/index").read_bytes()) == before
    assert max(map(len, done.stdout.splitlines())) <= 80
    new, old = read_rows(root.parent / "out/results.csv")
    assert (new["backend"], new["baseline"], old["backend"]) == ("k.py:fn", *["k.py:fn@HEAD"] * 2)
    assert float(new["change"]) == pytest.approx(1 / float(new["speedup"]), rel=1e-4)
    assert "Pass: nothing is slower" in (root.parent / "out/report.html").read_text()


def test_a_slowdown_in_an_installed_package_of_the_repository_fails(repository):
    """The old kernel must get the old package, though the new one is first on the path."""
    old = {"k.py": kernel("tuning.PAUSE", imports="from mine import tuning")}
    old |= {"src/mine/__init__.py": "", "src/mine/tuning.py": "PAUSE = 0.002"}
    root = repository(old, {"src/mine/tuning.py": "PAUSE = 0.02"})
    status, _, done = gate(root, "--markdown", env={"PYTHONPATH": str(root / "src")})
    assert status == 1
    assert done.stdout.startswith("**FAIL: 1 result slower by more than 50%")
    assert (root.parent / "out/against.md").read_text() == done.stdout


def test_on_a_cluster_the_old_kernel_gets_the_old_files(repository, monkeypatch):
    """One module is sent along with the kernel, and the workers find the other on their path."""
    distributed = pytest.importorskip("distributed")
    imports = "import beside\nfrom mine import tuning"
    files = ["beside.py", "src/mine/tuning.py"]
    old = {"k.py": kernel("max(beside.PAUSE, tuning.PAUSE)", imports=imports)}
    old |= {"src/mine/__init__.py": ""} | dict.fromkeys(files, "PAUSE = 0.002")
    root = repository(old, dict.fromkeys(files, "PAUSE = 0.02"))
    monkeypatch.setenv("PYTHONPATH", str(root / "src"))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=1, protocol="tcp://", **local) as cluster:
        status, printed, done = gate(root, f"--cluster={cluster.scheduler_address}")
    assert (status, "FAIL: 1 result slower by more than 50%" in printed) == (1, True), done


@pytest.mark.parametrize(("before", "status"), [(RIGHT, 1), (ONE_PASS, 0)])
def test_only_a_kind_that_became_wrong_fails(repository, before, status):
    root = repository({"k.py": kernel(variance=before)}, {"k.py": kernel(variance=ONE_PASS)})
    found, printed, _ = gate(root)
    assert (found, "FAIL: newly failing on offset" in printed) == (status, bool(status))
    assert "k.py:fn: FAILS on offset" in printed


@pytest.mark.parametrize(
    ("old", "cause"),
    [
        ({"k.py": kernel().replace("def fn", "def earlier")}, "defines nothing named 'fn'"),
        ({"other.py": kernel()}, "git has no k.py"),
    ],
)
def test_a_renamed_kernel_is_undecided(repository, old, cause):
    status, printed, _ = gate(repository(old, {"k.py": kernel()}))
    assert (status, "Pass" in printed) == (3, False)
    assert "UNDECIDED: 1 result had no time to be compared with. Choose a revision" in printed
    assert cause in printed


def test_an_old_kernel_that_loads_from_the_working_tree_is_not_compared(repository, tmp_path):
    path = tmp_path / "a repository/helper.py"
    load = f"""import importlib.util, sys
spec = importlib.util.spec_from_file_location("helper", {str(path)!r})
sys.modules["helper"] = importlib.util.module_from_spec(spec)"""
    status, printed, _ = gate(repository({"k.py": kernel(imports=load), "helper.py": ""}, {}))
    assert (status, "from the working tree" in printed) == (3, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend=k.py:fn", "--against=nowhere"], "git has no revision 'nowhere'"),
        (["--backend=k.py:fn", "--against=--help"], "git has no revision '--help'"),
        (["--backend=numpy", "--against=HEAD"], "needs a backend in a file"),
        (["--backend=../k.py:fn", "--against=HEAD"], "not a git repository"),
        (["--backend=k.py:fn", "--fail-above=3"], "add --against"),
        (["--backend=k.py:fn", "--against=HEAD", "--fail-above=-1"], "fail_above"),
    ],
)
def test_bad_usage_names_its_cause(repository, options, message):
    root = repository({"k.py": kernel()}, {"../k.py": kernel()})
    done = normbench("run", "--shape=3x24", *options, cwd=root)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
