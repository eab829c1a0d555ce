"""Makes a worker import a repository's code as it was at an earlier revision.

The old files lie in a folder of their own. A backend's package may also be on `sys.path` or be
installed in editable mode, and that must not lead the old backend to the new code.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

_OURS = ("normbench", "normops")


@dataclass(frozen=True)
class Checkout:
    working_tree: Path
    folder: Path
    """Where the revision's files are."""

    def counterpart(self, path: Path) -> Path:
        """The revision's version of a path in the working tree. Any other path stays."""
        path = path.resolve()
        installed = "site-packages" in path.parts or self._in_environment(path)
        if (
            installed
            or path.is_relative_to(self.folder)
            or not path.is_relative_to(self.working_tree)
        ):
            return path
        return self.folder / path.relative_to(self.working_tree)

    def _in_environment(self, path: Path) -> bool:
        """Whether it belongs to a Python that is installed inside the working tree."""
        prefixes = {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()} - {
            self.working_tree
        }
        return any(p.is_relative_to(self.working_tree) and path.is_relative_to(p) for p in prefixes)

    def enter(self) -> None:
        """From now on, this process finds the revision's files in place of the working tree's."""
        sys.meta_path.insert(0, self)
        if (here := self.counterpart(Path.cwd())).is_dir():
            os.chdir(here)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] in _OURS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or not (spec.has_location and spec.origin):
            return spec
        origin = Path(spec.origin).resolve()
        if (old := self.counterpart(origin)) == origin:
            return spec
        if not old.is_file():
            raise ModuleNotFoundError(f"git has no module {name!r} at that revision", name=name)
        return spec_from_file_location(name, old)

    def leaks(self, loaded: Iterable[Path]) -> list[Path]:
        """Those of the loaded files that come from the working tree after all."""
        return [path for path in loaded if self.counterpart(path) != path.resolve()]


@dataclass(frozen=True)
class OldBackend:
    spec: str
    """ "path.py:name", with the path in the checkout."""
    checkout: Checkout
