"""Numba's compiler, stopped at LLVM IR.

Left alone, it would link and optimise every helper and make machine code of it. None of that
is ever run, because `compiler` does all three once for the whole unit.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import CPUDispatcher
from numba.core.types import unliteral

_PASSES = (  # The others serve closures, arrays and exceptions, which kernels do without.
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    typed_passes.NopythonTypeInference,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Unfinished(JITCodeLibrary):  # type: ignore[misc]
    def add_linking_library(self, library: Any) -> None:
        callees = library._linking_libraries if isinstance(library, _Unfinished) else []
        self._linking_libraries += dict.fromkeys([library, *callees])

    def finalize(self) -> None:
        self._finalized = True

    def linked_ir(self) -> str:
        """The function, with all that it calls."""
        self._finalized = False
        with global_compiler_lock:
            super().finalize()
        return str(self.get_llvm_str())

    def _optimize_functions(self, module: Any) -> None:
        """If helpers are optimised before they are linked, some of their callees are lost."""
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """Asked only to give the function an environment, which it does not use."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class _ToIR(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        self.state.library = _Unfinished(self.state.targetctx.codegen(), "normops")
        passes = PassManager("normops")
        for step in _PASSES:
            passes.add_pass(step, step.__name__)
        passes.finalize()
        return [passes]


class Helper(CPUDispatcher):  # type: ignore[misc]
    """A function that only compiled code calls. Constant arguments share one compilation."""

    def __init__(self, function: Any, **options: object) -> None:
        bare = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        super().__init__(function, targetoptions=bare | options, pipeline_class=_ToIR)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(unliteral, args)), kws)
