"""Compiles a variant with NVRTC, which needs no GPU.

CuPy's own route needs a device, and flushes subnormal numbers to zero.
"""

from __future__ import annotations

from pathlib import Path

from cupy.cuda import nvrtc

from normops.errors import UnavailableError
from normops.kernels.cuda.job import Variant
from normops.runtime import disk_cache

KERNELS = Path(__file__).with_name("source")
_OLDEST = 70
_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",  # NVRTC 12 takes a generic lambda for host code.
    "--fmad=false",  # Every variant rounds where the source says, and so gives the same bits.
    "--ftz=false",
    "--ptxas-options=--verbose",
)


def present() -> bool:
    """Whether NVRTC's library loads."""
    try:
        nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError):
        return False
    return True


def target(capability: int) -> str:
    """Machine code if NVRTC knows the GPU. For a newer one, PTX that the driver translates."""
    known = [arch for arch in nvrtc.getSupportedArchs() if arch >= _OLDEST]
    if capability < min(known):
        raise UnavailableError(
            f"backend 'cupy' needs a GPU of compute capability {min(known) / 10} or later, "
            f"but this one has {capability / 10}"
        )
    if capability in known:
        return f"sm_{capability}"
    return f"compute_{max(arch for arch in known if arch < capability)}"


def image(variant: Variant, architecture: str) -> bytes:
    """The code that the driver loads, from the disk cache if it is there."""
    sources = disk_cache.source_hash(KERNELS)
    key = sources, variant.kernel, variant.definitions, _OPTIONS, architecture, nvrtc.getVersion()
    return disk_cache.cached(key, lambda: build(variant, architecture)[0])


def build(variant: Variant, architecture: str, folder: Path = KERNELS) -> tuple[bytes, str]:
    """The code, and the compiler's report on registers and spills."""
    name, headers = f"{variant.kernel}.cu", sorted(folder.glob("*.cuh"))
    texts, names = [h.read_bytes() for h in headers], [h.name.encode() for h in headers]
    program = nvrtc.createProgram((folder / name).read_text("utf-8"), name, texts, names)
    try:
        options = [*_OPTIONS, f"--gpu-architecture={architecture}", *variant.definitions]
        nvrtc.compileProgram(program, options)
        extract = nvrtc.getCUBIN if architecture.startswith("sm_") else nvrtc.getPTX
        return extract(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(f"NVRTC cannot compile {variant} for {architecture}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)
