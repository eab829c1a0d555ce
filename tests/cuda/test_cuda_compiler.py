"""NVRTC compiles every variant, with no GPU."""

import re
import struct

import pytest
from cuda_support import H100, problem, variants

from normops import UnavailableError
from normops.kernels.cuda import planner
from normops.kernels.cuda.job import Variant
from normops.operations import OPS

cupy = pytest.importorskip("cupy")
compiler = pytest.importorskip("normops.kernels.cuda.compiler")

SMALL = Variant("forward", *["bfloat16"] * 3, 768, 4, early=4)


def targets():
    """Every variant for the H100. Those that hold a row in registers also for the oldest and the
    newest GPUs and one between, but for float16, which takes the registers that bfloat16 does."""
    for variant in variants():
        yield variant, "sm_90"
        if variant.vectors and variant.dtype != "float16":
            yield from ((variant, other) for other in ("sm_75", "sm_80", "sm_100"))


@pytest.mark.parametrize(("variant", "architecture"), list(targets()), ids=str)
def test_every_variant_stays_in_registers(nvrtc_builds, variant, architecture):
    image, log = nvrtc_builds[variant, architecture].result()
    assert variant.entry.encode() in image
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    assert int(re.search(r"Used (\d+) registers", log)[1]) * variant.threads <= 1 << 16


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_turing_has_its_own_conversions(dtype):
    image, _ = compiler.build(Variant("forward", dtype, dtype, dtype, 768, 4, early=4), "sm_75")
    assert image.startswith(b"\x7fELF")


def test_the_image_is_whole_as_the_driver_reads_it():
    """CuPy drops the last byte of a binary, and the zero that ends Python's bytes replaces it."""
    image, _ = compiler.build(SMALL, "sm_90")
    programs, sections, _, _, program_size, program_count, section_size, section_count = (
        struct.unpack_from("<QQIHHHHH", image, 32)
    )
    end = max(programs + program_size * program_count, sections + section_size * section_count)
    assert end <= len(image) + 1


def test_arithmetic_is_as_written_and_loads_are_wide():
    ptx = compiler.build(SMALL, "compute_90")[0].decode()
    assert ".ftz" not in ptx
    assert not re.search(r"\b(add|sub|mul)\.f(32|64)", ptx), "the assembler may fuse these"
    assert not re.search(r"\b(atom|red)\.(global|shared)", ptx)
    assert "ld.global.nc.L1::no_allocate.v4" in ptx
    assert "st.global.v4" in ptx


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_load_precedes_the_first_sum(name, direction, dtype):
    launch = planner.schedule(
        problem(OPS[name, direction], (64, 4096), dtype), H100, True
    ).launches[0]
    assert launch.variant.early >= launch.variant.vectors
    before = compiler.build(launch.variant, "compute_90")[0].decode().partition("shfl.sync")[0]
    assert before.count("ld.global.nc") >= launch.variant.vectors * len(OPS[name, direction].inputs)


def test_targets():
    assert compiler.target(90) == "sm_90"
    assert compiler.target(990).startswith("compute_")
    with pytest.raises(UnavailableError, match=r"compute capability 7\.\d or later.* has 6\.1"):
        compiler.target(61)


def test_an_image_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMOPS_CACHE_DIR", str(tmp_path))
    first = compiler.image(SMALL, "sm_90")
    monkeypatch.setattr(compiler, "build", lambda *_: (b"built again", ""))
    assert compiler.image(SMALL, "sm_90") == first
    assert compiler.image(SMALL, "sm_80") == b"built again"
    monkeypatch.setattr(compiler.disk_cache, "source_hash", lambda path: "edited")
    assert compiler.image(SMALL, "sm_90") == b"built again"


def test_a_failure_shows_the_compiler_log():
    with pytest.raises(RuntimeError, match=r'"float8" is undefined'):
        compiler.build(Variant("forward", "float8", "float32", "float32", 512), "sm_90")


@pytest.mark.parametrize(
    ("name", "x", "y", "instruction"),
    [("WIDEN", "float", "double", "cvt.f64.f32"), ("NARROW", "double", "float", "cvt.rn.f32.f64")],
)
def test_conversions_keep_subnormals_under_cupys_options(name, x, y, instruction):
    from normops.arrays import cupy_arrays

    nvrtc, operation = cupy.cuda.nvrtc, getattr(cupy_arrays, name).operation
    source = f"__global__ void f(const {x} x, {y}* to) {{ {y}& y = *to; {operation}; }}"
    program = nvrtc.createProgram(source, "f.cu", (), ())
    nvrtc.compileProgram(program, ["-ftz=true"])
    assert instruction.encode() in nvrtc.getPTX(program)
