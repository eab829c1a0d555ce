"""Takes the backends' files as git has them at a revision, into a temporary folder."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from normbench.errors import UsageError
from normbench.workers.backend_file import split
from normbench.workers.revision import Checkout, OldBackend

MOST_BYTES = 4_000_000_000


@contextlib.contextmanager
def earlier(specs: Mapping[str, str], revision: str) -> Iterator[dict[str, OldBackend]]:
    """Each backend that is a file, as it was then, under its name in results."""
    places = {label: place for label, spec in specs.items() if (place := split(spec))}
    if revision and not places:
        raise UsageError("--against needs a backend in a file, such as --backend mine.py:fn")
    with tempfile.TemporaryDirectory(prefix="normbench-") as scratch:
        checkouts: dict[Path, Checkout] = {}
        found = {}
        for label, (path, name) in places.items() if revision else ():
            root = Path(_git(path.resolve().parent, "rev-parse", "--show-toplevel")).resolve()
            if root not in checkouts:
                folder = Path(scratch, str(len(checkouts)), root.name).resolve()
                checkouts[root] = _check_out(root, revision, folder)
            old = checkouts[root].folder / path.resolve().relative_to(root)
            found[f"{label}@{revision}"] = OldBackend(f"{old}:{name}", checkouts[root])
        yield found


def _check_out(root: Path, revision: str, folder: Path) -> Checkout:
    """The whole tree, since a kernel may read any file. The repository's own index is not used."""
    try:
        tree = _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}")
    except UsageError:
        raise UsageError(
            f"git has no revision {revision!r} in {root}; a shallow clone must fetch it first"
        ) from None
    sizes = (line.split()[3] for line in _git(root, "ls-tree", "-r", "-l", tree).splitlines())
    if (size := sum(int(word) for word in sizes if word.isdecimal())) > MOST_BYTES:
        limit = f"{MOST_BYTES / 1e9:g}"
        raise UsageError(f"{revision} holds {size / 1e9:.1f} GB, and --against takes {limit} GB")
    folder.mkdir(parents=True)
    index = {"GIT_INDEX_FILE": f"{folder}.index"}
    whole = "-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"
    _git(root, *whole, "read-tree", tree, **index)
    _git(root, *whole, "checkout-index", "--all", f"--prefix={folder}{os.sep}", **index)
    return Checkout(root, folder)


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=os.environ | variables, capture_output=True
        )
    except FileNotFoundError:
        raise UsageError("--against needs git, which is not installed") from None
    if done.returncode:
        raise UsageError(f"--against: git in {folder} says {os.fsdecode(done.stderr).strip()!r}")
    return os.fsdecode(done.stdout).rstrip("\n")
