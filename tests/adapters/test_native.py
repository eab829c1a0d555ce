"""C, C++ and CUDA through normops.native."""

import pickle
import re
import shutil
import subprocess

import numpy as np
import pytest

import normops
from normbench.testing import assert_correct
from normbench.workers import backend_file
from normops import registry
from normops.adapters.native_code import guards
from normops.adapters.native_code.build import Build
from normops.arrays import frameworks
from normops.errors import BuildError, OutOfBoundsError, UnknownParameterError

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")

RMS = """
#include <math.h>
#include "scale.h"
#ifndef FAULT
#define FAULT
#endif
static void rms(T *y, T *x, G *gamma, T *rstd, long rows, long width, double eps) {
    for (long row = 0; row < rows; row++) {
        double sum = 0;
        for (long i = 0; i < width; i++) sum += (double)x[row * width + i] * x[row * width + i];
        double r = rstd[row] = SCALE / sqrt(sum / width + eps);
        for (long i = 0; i < width; i++) y[row * width + i] = x[row * width + i] * r * gamma[i];
    }
    if (rows) { FAULT; }
}
"""
CALL = "rms(y, x, gamma, rstd, rows, width, eps)"
X = np.random.default_rng(0).standard_normal((3, 20)).astype("f4")
GAMMA = X[0].copy()


@pytest.fixture
def native(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMOPS_CACHE_DIR", str(tmp_path / "cache"))
    (folder := tmp_path / "a $folder #1").mkdir()
    (folder / "scale.h").write_text("#define SCALE 1\n")

    def make(name="rms.c", text="typedef float T, G;\n" + RMS, **keywords):
        (folder / name).write_text(text)
        return normops.native(folder / name, **{"forward": CALL, "op": "rms_norm"} | keywords)

    make.folder = folder
    return make


def test_a_template_takes_each_dtype(native):
    text = RMS.replace("static void", "template <class T, class G> void")
    kernel = native("rms.cpp", text, dtypes=["float64", "float32"], flags="-O1 -Wall -Werror -lm")
    findings = assert_correct(kernel, kinds=["ordinary", "eps", "parameters", "empty"]).findings
    assert all(finding.cases for finding in findings)


def test_in_place_the_result_is_the_operand(native):
    assert_correct(
        native(forward=CALL.replace("(y", "(/* y */ x"), overwrites="x"), kinds="new-values"
    )


def test_the_library_calls_it_and_pickle_keeps_it(native):
    kernel, out = pickle.loads(pickle.dumps(native())), np.empty_like(X)
    for gamma, eps in [(GAMMA, 1e-5), (GAMMA, 0.5), (None, 0.5)]:
        expected = normops.rms_norm(X, gamma, eps, backend="numpy")
        np.testing.assert_allclose(normops.rms_norm(X, gamma, eps, backend=kernel), expected, 1e-6)
        normops.rms_norm(X, gamma, eps, backend=kernel, out=out)
        np.testing.assert_allclose(out, expected, 1e-6)


def test_results_are_aligned_and_never_handed_out_twice(native):
    kernel = native()
    rows = [normops.rms_norm(X, GAMMA, backend=kernel)[0] for _ in range(4)]
    assert [row.ctypes.data % 64 for row in rows] == [0] * 4
    assert len({row.ctypes.data for row in rows}) == 4


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("y[rows * width] = 0", "writes past the end of y"),
        ("*(volatile T *)&x[rows * width]", "reads past the end of x"),
        ("*(volatile T *)&gamma[width + 2000]", "reads past the end of gamma"),
        ("rstd[rows] = 1", "writes past the end of rstd"),
        ("*(volatile T *)&x[-1]", "reads before the start of x"),
    ],
)
def test_an_access_outside_an_array_is_named(native, fault, told):
    with pytest.raises(AssertionError, match=told):
        assert_correct(native(flags=[f"-DFAULT={fault}"]), kinds="examples")


def test_margins_name_a_write():
    def overrun(arrays):
        np.lib.stride_tricks.as_strided(arrays["y"], (61,), (4,))[-1] = 0

    guards.with_margins(lambda arrays: None, {"y": X}, frameworks.get("numpy"))
    with pytest.raises(OutOfBoundsError, match="writes past the end of y"):
        guards.with_margins(overrun, {"x": X, "y": X}, frameworks.get("numpy"))


@pytest.mark.parametrize(
    ("keywords", "told"),
    [
        ({"text": "int f() { return missing; }"}, r"rms.c:1:\d+: error: .*missing"),
        ({"dtypes": "float64"}, "incompatible.pointer"),
        ({"forward": "rsm(y)"}, "the forward statement for float32:1"),
        ({"text": "void f(void);", "forward": "f()"}, "does not link: undefined symbol: f"),
    ],
)
def test_the_compilers_own_errors_are_shown(native, keywords, told):
    with pytest.raises(BuildError, match=told):
        native(**keywords).unavailable("cpu")


def test_the_cache_knows_headers_and_flags(native, monkeypatch):
    builds, build = [], Build._build
    monkeypatch.setattr(Build, "_build", lambda self: builds.append(1) or build(self))

    def result(**keywords):
        return normops.rms_norm(X, GAMMA, backend=native(**keywords))

    first = result()
    assert (np.array_equal(result(), first), len(builds)) == (True, 1)
    (native.folder / "scale.h").write_text("#define SCALE 2\n")
    np.testing.assert_array_equal(result(), 2 * first)
    assert result(flags=["-DFAULT=y[0] = 7"])[0, 0] == 7


def test_a_static_library_is_linked_afresh(native):
    for value in (1, 2):
        (native.folder / "k.c").write_text(f"int k(void) {{ return {value}; }}")
        subprocess.run(
            "cc -c -fPIC k.c && ar rc libk.a k.o", shell=True, cwd=native.folder, check=True
        )
        kernel = native(
            text="#define eps 0\nint k(void);",
            forward="y[0] = k()",
            flags=[f"-L{native.folder}", "-lk"],
        )
        assert normops.rms_norm(X, GAMMA, backend=kernel)[0, 0] == value


def test_fast_math_does_not_change_the_process(native):
    normops.rms_norm(X, GAMMA, backend=native(flags=["-Ofast"]))
    assert np.float32(1e-40) * np.float32(2) > 0


def test_parameters_are_macros(native):
    (native.folder / "scale.h").write_text("")
    tuned = [registry.as_backend(native(), parameters={"SCALE": scale}) for scale in (1, 2)]
    once, twice = (normops.rms_norm(X, GAMMA, backend=each) for each in tuned)
    np.testing.assert_array_equal(twice, 2 * once)
    with pytest.raises(UnknownParameterError, match="did you mean SCALE"):
        registry.as_backend(native(), parameters={"SCLE": 1})
    (native.folder / "scale.h").write_text("#define SCALE 1\n")
    with pytest.raises(BuildError, match="#ifndef SCALE"):
        registry.as_backend(native(), parameters={"SCALE": 2}).unavailable("cpu")


def test_without_a_compiler_it_is_unavailable(native, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "there is no no-such-compiler" in native().unavailable("cpu")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_is_compiled_even_without_a_gpu(native):
    text = "template <class T> __global__ void copy(T *y, T *x) { y[blockIdx.x] = x[blockIdx.x]; }"
    launch = "copy<<<rows * width, 1, 0, stream>>>(y, x)"
    reason = native("k.cu", text, forward=launch, dtypes="bfloat16").unavailable("cuda")
    assert reason is None or re.match("k.cu compiles, but", reason)
    with pytest.raises(BuildError, match="blockIndex"):
        native("k.cu", text.replace("Idx", "Index"), forward=launch).unavailable("cuda")


def test_a_cluster_is_sent_the_sources_and_their_headers(tmp_path):
    files = {
        "k.py": 'import normops\nk = normops.native("src/k.c", flags=["-Iinclude"])',
        "src/k.c": '#include "a.h"\n#include <b.h>\n#include <math.h>',
        "src/a.h": "",
        "include/b.h": "",
        "src/private.c": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(backend_file.sources(tmp_path / "k.py")) == set(files) - {"src/private.c"}
