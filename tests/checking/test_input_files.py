"""`--input`: a user's activations, and reproducers."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from check_support import invoke
from cli_support import SUPPORT, normbench, read_rows
from normbench.cases import corpus, input_files, reproducers
from normbench.cases.values import cast
from normbench.errors import UsageError
from normops.operations import OPS

X = 1000 + np.random.default_rng(0).standard_normal((2, 3, 16), np.float32)
GAMMA = np.linspace(-1, 2, 16, dtype=np.float32)


def save(path, **arrays):
    if path.suffix == ".npy":
        np.save(path, arrays["x"])
    elif path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)
    return path


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("a.npy", {"x": np.asfortranarray(X)}),
        ("a.npz", {"x": X.astype(">f4"), "gamma": GAMMA.reshape(1, 1, 16), "beta": GAMMA}),
        ("a.safetensors", {"x": cast(X - 1000, "bfloat16"), "gamma": GAMMA}),
    ],
)
def test_activations_are_checked_as_they_are(tmp_path, name, arrays):
    save(tmp_path / name, **arrays)
    named = ["--backend", "numpy", "--backend", f"{SUPPORT}/faulty_formulas.py:zeros"]
    run = normbench if name.endswith("safetensors") else invoke
    done = run("check", *named, "--input", name, "--out", "o", "--in-process", cwd=tmp_path)
    right, wrong = read_rows(tmp_path / "o" / "checks.csv")
    assert (done.returncode, right["grade"], wrong["grade"]) == (1, "tight", "wrong")
    assert right["case"] == f"{name} ({arrays['x'].dtype.name} 2x3x16, eps 1e-05)"
    assert wrong["cause"] == "y is all zeros."


def test_every_file_is_checked_in_its_own_dtype(tmp_path):
    for name, x in [("a", X - 1000), ("b", X), ("b/half", cast(X - 1000, "float16"))]:
        (tmp_path / name).mkdir()
        save(tmp_path / name / ("h.npy" if "half" in name else "x.npy"), x=x)
    files = [f"--input={path}" for path in ("b/x.npy", "b/half/h.npy", "a/x.npy")]
    kernel = f"--backend={SUPPORT}/faulty_formulas.py:mean_of_squares"
    done = invoke("check", kernel, *files, "--out=o", "--in-process", cwd=tmp_path)
    found = [(r["kind"], r["dtype"], r["status"]) for r in read_rows(tmp_path / "o/checks.csv")]
    assert done.returncode == 1
    assert found == [
        ("b/x.npy", "float32", "wrong"),
        ("h.npy", "float16", "ok"),
        ("a/x.npy", "float32", "ok"),
    ]


def test_every_file_is_timed_and_none_may_be_missing(tmp_path):
    files = [f"--input={save(tmp_path / f'{n}.npy', x=X[:n])}" for n in (1, 2)]
    options = "--backend=numpy", "--budget=0.01"
    assert invoke("run", *options, *files, "--out=o", cwd=tmp_path).returncode == 0
    timed = [(row["input"], row["shape"]) for row in read_rows(tmp_path / "o/results.csv")]
    assert timed == [("1.npy", "1x3x16"), ("2.npy", "2x3x16")]
    for command in ("check", "run"):
        done = invoke(command, "--input=absent.npy", *files, cwd=tmp_path)
        assert (done.returncode, "cannot use absent.npy" in done.stderr) == (2, True)


def test_a_file_that_the_backend_does_not_take_is_no_pass(tmp_path):
    (tmp_path / "k.py").write_text(
        "import normops, honest_kernels\n"
        "f = normops.backend(dtypes='float32')(honest_kernels.two_pass)"
    )
    files = save(tmp_path / "a.npy", x=X), save(tmp_path / "b.npy", x=X.astype(np.float64))
    inputs = [f"--input={file}" for file in files]
    done = invoke("check", "--backend=k.py:f", *inputs, "--in-process", cwd=tmp_path)
    assert done.returncode == 2
    assert "incomplete: no case was checked of b.npy" in " ".join(done.stdout.split())


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_is_refused_by_name(tmp_path, suffix, dtype):
    path = save(tmp_path / f"a{suffix}", x=(X - 1000).astype(dtype))
    with pytest.raises(UsageError, match=r"cannot use .*but not float8.*cast it"):
        input_files.read(path)


def test_no_values_is_not_a_pass(tmp_path):
    done = invoke("check", "--input", save(tmp_path / "a.npy", x=X[:0]), cwd=tmp_path)
    assert done.returncode == 2
    assert "holds no values" in done.stderr


def test_what_the_file_lacks_is_made_up_or_left_absent(tmp_path):
    given = input_files.read(save(tmp_path / "a.npz", x=X, gamma=GAMMA))
    operands = given.operands(OPS["add_layer_norm", "forward"], "float16", 0)
    assert {name: a.dtype.name for name, a in operands.items()} == dict.fromkeys(
        ["x", "residual", "gamma"], "float16"
    )


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "raw.npy", "raw.npz", "raw.pt"])
def test_nothing_is_unpickled(tmp_path, name):
    path, trap = tmp_path / name, Trap(tmp_path / "unpickled")
    if path.stem == "raw":
        path.write_bytes(pickle.dumps(trap))
    else:
        save(path, x=np.array([trap]))
    with pytest.raises(UsageError, match=f"cannot use .*{name}"):
        input_files.read(path)
    assert not trap.path.exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_a_truncated_file_is_refused(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", x=X)
    whole = path.read_bytes()
    for size in (0, 5, 40, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(UsageError, match="cannot use"):
            input_files.read(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "it has none"),
        ({"hidden": X}, "it has hidden"),
        ({"x": X, "weight": GAMMA}, "it has x, weight"),
        ({"x": X, "gamma": GAMMA[:5]}, r"gamma .*\(5,\)"),
        ({"x": X, "dy": X[0]}, r"dy .*\(3, 16\)"),
        ({"x": X, "residual": X.astype(np.float16)}, "residual .*float16"),
        ({"x": np.float32(1)}, "x must"),
        ({"x": X * 1j}, "complex"),
        ({"x": np.array(["a"])}, "x must"),
        ({"x": cast(X, "bfloat16")}, "save bfloat16 as .safetensors"),
    ],
)
def test_wrong_contents_are_named(tmp_path, arrays, message):
    with pytest.raises(UsageError, match=message):
        input_files.read(save(tmp_path / "a.npz", **arrays))


def described(case):
    steps = [
        (step.operation, step.eps, name, p.layout, p.offset, p.buffer.tobytes())
        for step in case.steps
        for name, p in step.operands.items()
    ]
    documented = case.documented and (case.documented[0].tobytes(), case.documented[1])
    return case.kind, case.name, case.graph, case.repeats, documented, steps


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(OPS["layer_norm", "forward"], "float64"), (OPS["add_rms_norm", "backward"], "bfloat16")],
)
def test_a_reproducer_keeps_everything(tmp_path, op, dtype):
    kinds = ("examples", "eps", "non-finite", "parameters", "mixed-dtypes", "ranks", "empty")
    path = tmp_path / "case.safetensors"
    for kind in corpus.select((*kinds, "layouts", "alignment", "new-values", "stream", "large")):
        for case in corpus.cases(kind, op, dtype, 1e-5, 0, "cuda"):
            path.write_bytes(reproducers.dumps(case))
            assert described(input_files.read(path).replay) == described(case)


def one_call(**changes):
    place = {"tensor": "x", "steps": [48, 16, 1], "skew": 0} | changes
    return [{"operation": ["layer_norm", "forward"], "eps": 1e-5, "operands": {"x": place}}]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "upgrade normbench"),
        ({"steps": []}, "no calls"),
        ({"steps": one_call(tensor="y")}, "lacks 'y'"),
        ({"steps": one_call(steps=[1])}, "cannot use"),
        ({"steps": one_call(steps=[2**40, 16, 1])}, "span more"),
        ({"steps": one_call(skew=-99)}, "cannot use"),
        ({"steps": [one_call()[0] | {"eps": -1}]}, "eps"),
        ({"steps": [one_call()[0] | {"operation": ["layer_norm", "backward"]}]}, "lacks 'dy'"),
        ({"repeats": "many"}, "cannot use"),
    ],
)
def test_a_damaged_reproducer_is_refused(tmp_path, changes, message):
    sound = {"version": 1, "kind": "eps", "name": "a", "graph": False, "repeats": 1}
    metadata = {"normbench": json.dumps(sound | {"steps": one_call()} | changes)}
    safetensors.numpy.save_file({"x": X}, tmp_path / "a.safetensors", metadata)
    with pytest.raises(UsageError, match=message):
        input_files.read(tmp_path / "a.safetensors")
