"""The CPU that code is compiled for: this one, or the one that NUMBA_CPU_NAME names."""

from __future__ import annotations

import functools
import os
from typing import Any

from llvmlite import binding

_HALF_PROBE = """
define <8 x half> @probe(<8 x half> %a) {
  %wide = fpext <8 x half> %a to <8 x float>
  %square = fmul <8 x float> %wide, %wide
  %sum = fadd <8 x float> %square, %wide
  %narrow = fptrunc <8 x float> %sum to <8 x half>
  ret <8 x half> %narrow
}
"""


@functools.cache
def cpu() -> tuple[str, str]:
    """The CPU's name and features."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if name else binding.get_host_cpu_features().flatten()
    return name or binding.get_host_cpu_name(), features


def machine() -> Any:
    """A new LLVM target machine, set up for code that is loaded into this process."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    name, features = cpu()
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=relocation, jit=True)


@functools.cache
def converts_half() -> bool:
    """Whether the CPU has instructions for float16. LLVM would call a missing library."""
    return "sfhf2" not in machine().emit_assembly(binding.parse_assembly(_HALF_PROBE))


@functools.cache
def register_bytes() -> int:
    """The size of a vector register. Narrower ones than 32 bytes count as pairs."""
    features = cpu()[1]
    if features:
        return 64 if "+avx512f" in features else 32
    probe = "define <16 x float> @probe(<16 x float> %a) {\n%b = fadd <16 x float> %a, %a\n"
    code = machine().emit_assembly(binding.parse_assembly(probe + "ret <16 x float> %b }"))
    return 64 if "zmm" in code else 32
