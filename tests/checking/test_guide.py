"""The commands of docs/your-kernel.md do what it says, and docs/accuracy.md lists every kind."""

import importlib.util
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from check_support import invoke
from normbench.cases import corpus
from normbench.testing import assert_correct

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "your-kernel.md").read_text()


def test_fail_replay_fix_and_time(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = re.findall(r"^\$ normbench (.*)", GUIDE.replace("\\\n", ""), re.MULTILINE)
    failing, replayed, fixed, timed = (invoke(*shlex.split(c), cwd=tmp_path) for c in commands)
    assert [done.returncode for done in (failing, replayed, fixed, timed)] == [1, 1, 0, 0]
    assert "Cancellation" in failing.stdout
    assert "Cancellation" in replayed.stdout
    assert "passes the core kinds" in fixed.stdout
    assert "two_pass.py:layer_norm" in timed.stdout


@pytest.mark.parametrize("command", re.findall(r"\| `normbench (check .*)` \|", GUIDE))
def test_the_example_of_each_route_passes(command, tmp_path):
    for library in re.findall("jax|triton", command) or ["torch"]:
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    brief = "--kind", "examples", "--dtype", "float32"
    done = invoke(*shlex.split(command), *brief, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_route_shows_its_example_as_it_is():
    files = "".join(path.read_text() for path in (ROOT / "examples").glob("*.py"))
    routes = GUIDE.partition("## Declare what it takes")[0]
    for code in re.findall(r"^```python\n(.*?)^```", routes, re.M | re.S):
        assert code in files


def test_the_example_of_a_test_passes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(ROOT / "examples" / "test_two_pass.py")["test_layer_norm"]()


def test_the_example_of_a_declaration_passes():
    pytest.importorskip("torch")
    checks = assert_correct(f"{ROOT}/examples/torch_rms.py:rms_norm", kinds="core")
    assert {(f.op, f.dtype) for f in checks.findings} == {
        ("rms_norm", "float32"),
        ("rms_norm", "bfloat16"),
    }


def test_every_kind_is_documented_in_its_tier():
    core, extreme = (ROOT / "docs" / "accuracy.md").read_text().split("### Extreme kinds")
    for kind in corpus.KINDS.values():
        assert f"| `{kind.name}` |" in (core if kind.core else extreme)
