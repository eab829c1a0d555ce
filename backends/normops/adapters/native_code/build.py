"""Builds a shared library with the system's compiler, and caches it by all that went into it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from normops.errors import BuildError, UnavailableError
from normops.runtime import disk_cache, import_module

LANGUAGES = {".c": ".c", ".h": ".c", ".cu": ".cu", ".cuh": ".cu"}
LANGUAGES |= dict.fromkeys((".cc", ".cpp", ".cxx", ".hh", ".hpp"), ".cpp")
_COMPILERS = {".c": ("CC", "cc"), ".cpp": ("CXX", "c++"), ".cu": ("CUDACXX", "nvcc")}
_FLAGS = {
    # C would only warn of a pointer of another type, and then compute nonsense.
    ".c": ["-fPIC", "-Werror=incompatible-pointer-types", "-Werror=implicit-function-declaration"],
    ".cpp": ["-fPIC"],
    ".cu": ["-Xcompiler=-fPIC"],
}
_FOR_THE_LINKER = re.compile(r"-l.+|-L.+|-Wl,.+|[^-].*\.(a|o|so[.\d]*|dylib)")
_FLUSHING = ("-Ofast", "-ffast-math", "-funsafe-math-optimizations")
"""Given to the linker, these make the whole process flush subnormal numbers to zero."""
_MOST_LINES = 60


@dataclass(frozen=True)
class Build:
    sources: Sequence[Path]
    glue: str
    """Code that follows the sources, in the same unit."""
    folder: Path
    """Where the compiler runs, so that paths in the flags start there."""
    flags: Sequence[str] = ()
    macros: Mapping[str, object] = field(default_factory=dict)

    @property
    def language(self) -> str:
        """The suffix of the unit: CUDA if any source is, and else C++ if any is."""
        return max(
            (LANGUAGES[path.suffix] for path in self.sources), key=[".c", ".cpp", ".cu"].index
        )

    @functools.cached_property
    def compiler(self) -> list[str]:
        variable, usual = _COMPILERS[self.language]
        command = shlex.split(os.environ.get(variable) or usual)
        if not shutil.which(command[0]):
            raise UnavailableError(
                f"there is no {command[0]}: install it, or name one in {variable}"
            )
        return command

    def files(self, of_the_system: bool) -> list[Path]:
        """The sources, and the headers that they include."""
        with tempfile.TemporaryDirectory(prefix="normops-") as scratch:
            rule = self._compile(Path(scratch), "-M" if of_the_system else "-MM").stdout
        words = re.split(r"(?<!\\)\s+", rule.replace("\\\n", " ").partition(":")[2].strip())
        names = [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]
        return [path for name in names if (path := self.folder / name).is_file()]

    @functools.cached_property
    def digest(self) -> str:
        """Of the code alone, wherever it lies and whatever compiles it."""
        linked = [self.folder / flag for flag in self.flags if not flag.startswith("-")]
        files = [*self.files(of_the_system=True), *filter(Path.is_file, linked)]
        parts = [repr((self.glue, self.flags, self.macros)).encode(), *map(Path.read_bytes, files)]
        return hashlib.sha256(b"\0".join(parts)).hexdigest()

    def unit(self) -> bytes:
        """The object file. Only that is cached: a library that it is linked with may change."""
        version = self._run(self.compiler, "--version").stdout
        cpu = import_module("normops.runtime.target").cpu()  # For -march=native.
        return disk_cache.cached(("unit", self.digest, self.compiler, version, cpu), self._build)

    def load(self) -> ctypes.CDLL:
        with tempfile.TemporaryDirectory(prefix="normops-") as scratch:
            unit, library = Path(scratch, "unit.o"), Path(scratch, "kernel.so")
            unit.write_bytes(self.unit())
            flags = [flag for flag in self.flags if flag not in _FLUSHING]
            # A function of the user's must not give way to one of the same name in this process.
            own_first = ["-Xlinker", "-Bsymbolic"] * (os.uname().sysname == "Linux")
            self._run(self.compiler, "-shared", unit, "-o", library, *flags, *own_first, "-lm")
            try:
                return ctypes.CDLL(str(library))
            except OSError as error:
                cause = str(error).removeprefix(f"{library}: ")
                raise BuildError(f"{self.sources[0].name} does not link: {cause}") from None

    def _build(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="normops-") as scratch:
            unit = Path(scratch, "unit.o")
            warnings = self._compile(Path(scratch), "-c", "-o", unit).stderr
            for name in self.macros:
                if re.search(rf"\b{name}\W+(macro )?redefined", warnings):
                    remedy = f"put #ifndef {name} around its #define"
                    raise BuildError(f"the source sets {name} whatever it is given: {remedy}")
            return unit.read_bytes()

    def _compile(self, scratch: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
        (unit := scratch / f"glue{self.language}").write_text(self.glue, "utf-8")
        return self._run(
            self.compiler,
            *("-O2", *_FLAGS[self.language]),
            *(flag for flag in self.flags if not _FOR_THE_LINKER.fullmatch(flag)),
            *(
                f"-D{name}={int(v) if isinstance(v, bool) else v}"
                for name, v in self.macros.items()
            ),
            *(word for path in self.sources for word in ("-include", path)),
            *(unit, *arguments),
        )

    def _run(self, compiler: Sequence[str], *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [*compiler, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, errors="replace")
        if done.returncode:
            lines = (done.stderr or done.stdout).replace(f"{self.folder}{os.sep}", "").splitlines()
            shown = [line for line in lines if "from <command-line>" not in line][:_MOST_LINES]
            raise BuildError("\n".join([f"{self.sources[0].name} does not compile:", *shown]))
        return done
