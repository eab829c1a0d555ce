"""Reads `--input FILE`: a user's own activations, or a reproducer. Nothing is unpickled."""

from __future__ import annotations

import hashlib
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors

from normbench import machine
from normbench.cases import corpus, reproducers, values
from normbench.cases.corpus import Case, Kind
from normbench.cases.corpus.kinds import CaseMaker
from normbench.cases.inputs import Inputs, rows_last
from normbench.errors import UsageError
from normops.arrays import DTYPES, Array, frameworks
from normops.dispatch import arguments
from normops.interface import Problem
from normops.operations import OPERANDS, OPS, PARAMETERS, Op

_READABLE = re.compile(r"F(16|32|64)|BF16|[IU](8|16|32|64)|BOOL")
"""Among the dtypes of safetensors."""
_CAST_IT = (
    "normbench takes float64, float32, float16 and bfloat16, but not float8 or other types; "
    "cast it to one of those before saving"
)
_UNREADABLE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)


@dataclass(frozen=True, eq=False)
class InputFile:
    path: Path
    name: str
    digest: str
    arrays: Mapping[str, Array]
    replay: Case | None
    """The exact case, if the file is a reproducer."""

    @property
    def dtype(self) -> str:
        """That of the data. In a backward, x may be wider."""
        return str(self.arrays.get("dy", self.arrays["x"]).dtype.name)

    def operands(self, op: Op, dtype: str, seed: int) -> dict[str, Array]:
        """What the file has, and made-up values for a residual or gradient that it lacks.

        In x's own dtype, gamma and beta keep theirs.
        """
        # A reproducer holds its case as the harness does.
        arrays = {n: a if self.replay else rows_last(op, a) for n, a in self.arrays.items()}
        x, kept = arrays["x"], PARAMETERS if self.dtype == dtype else ()
        wanted = [name for name in op.inputs if name not in (*self.arrays, *PARAMETERS)]
        made = values.companions(op, x.shape, dtype, values.generator(seed)) if wanted else {}
        given = {
            name: array if name in kept else values.cast(array, op.dtype_of(name, dtype))
            for name, array in arrays.items()
            if name in op.inputs
        }
        return {name: made[name] for name in wanted} | given

    def require_fit(self, op: Op, dtype: str) -> None:
        """A row that overflows is NaN, which any kernel would get right."""
        x, own = self.arrays["x"], {n: a for n, a in self.arrays.items() if n in op.inputs}
        if not self.replay:
            try:
                _check_layouts(op, own)
            except (ValueError, TypeError) as error:
                raise UsageError(f"cannot use {self.name} for {op.label}: {error}") from None
            if x.size and not np.isfinite(rows_last(op, x)).all(axis=-1).any():
                raise UsageError(f"every row of x in {self.name} holds NaN or infinity")
        for name, array in own.items():
            wanted = op.dtype_of(name, dtype)
            if (
                self.dtype == dtype
                and name not in PARAMETERS
                and array.itemsize > DTYPES[wanted].itemsize
            ):
                raise UsageError(
                    f"{name} in {self.name} is float32 beside {dtype} data; name that form, as in "
                    "--op add_rms_norm:residual=float32"
                )
            if (
                self.dtype != dtype
                and (np.isfinite(array) & ~np.isfinite(values.cast(array, wanted))).any()
            ):
                raise UsageError(f"{name} in {self.name} has values too large for {wanted}")

    def kind(self, subjects: Collection[tuple[str, str, str]], among_others: bool) -> Kind:
        """The file as a kind of check, for these operations, directions and dtypes.

        A reproducer fails the command whatever the tier of its kind.
        """
        name = self.replay.kind if self.replay and self.replay.kind in corpus.KINDS else "input"
        name = self.name if among_others else name
        return Kind(name, True, partial(self._cases, subjects), from_file=True)

    def _cases(self, subjects: Collection[tuple[str, str, str]], make: CaseMaker) -> Iterator[Case]:
        if (make.op.label, make.op.direction, make.dtype) not in subjects:
            return
        if self.replay:
            yield self.replay
        else:
            operands = self.operands(make.op, make.dtype, make.seed)
            yield Case("input", self.name, (Inputs.of(make.op, operands, make.eps),))


def read_all(paths: Sequence[str]) -> dict[str, InputFile]:
    """Each file by its name in results. It loses its folder, unless that tells two apart."""
    names = [Path(path).name for path in paths]
    files = [
        replace(read(Path(path)), name=name if names.count(name) == 1 else path)
        for path, name in zip(paths, names, strict=True)
    ]
    return {file.name: file for file in files}


def read(path: Path) -> InputFile:
    try:
        arrays, metadata = _arrays(path)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        if metadata is None:
            return InputFile(path, path.name, digest, _checked(arrays), None)
        case = reproducers.loads(arrays, metadata)
        first, *_ = [_checked(step.arrays) for step in case.steps]
        return InputFile(path, path.name, digest, first, case)
    except KeyError as error:
        raise UsageError(f"cannot use {path}: it lacks {error}") from error
    except (*_UNREADABLE, ValueError, TypeError, IndexError, MemoryError) as error:
        cause = getattr(error, "strerror", None) or error
        if "'<f1'" in str(error):  # NumPy writes this for float8_e5m2, and cannot read it.
            cause = f"it holds an 8-bit type. {_CAST_IT}"
        raise UsageError(f"cannot use {path}: {cause}") from error


def _arrays(path: Path) -> tuple[dict[str, Array], str | None]:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".safetensors"):
        raise ValueError("it must be a .npy, .npz or .safetensors file")
    _require_room(path.stat().st_size)
    if suffix == ".safetensors":
        _ = DTYPES["bfloat16"]  # NumPy must know that name.
        with safetensors.safe_open(path, "numpy") as file:
            metadata = (file.metadata() or {}).get(reproducers.METADATA_KEY)
            keys = file.keys()
            for key in keys:
                if not _READABLE.fullmatch(dtype := file.get_slice(key).get_dtype()):
                    raise ValueError(f"{key} has dtype {dtype}. {_CAST_IT}")
            return {key: file.get_tensor(key) for key in keys}, metadata
    if suffix == ".npy":
        with path.open("rb") as stream:
            return {"x": np.lib.format.read_array(stream, allow_pickle=False)}, None
    with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
        assert archive.zip
        _require_room(sum(member.file_size for member in archive.zip.infolist()))
        return dict(archive), None


def _require_room(size: int) -> None:
    if 4 * size > (free := machine.free_bytes()):
        raise ValueError(
            f"it holds {size / 1e9:.1f} GB, over a quarter of the {free / 1e9:.1f} GB free"
        )


def _checked(found: Mapping[str, Array]) -> dict[str, Array]:
    if "x" not in found or not set(found) <= set(OPERANDS):
        others, present = ", ".join(list(OPERANDS)[1:]), ", ".join(found) or "none"
        raise ValueError(f"its keys must be x and any of {others}; it has {present}")
    for name, array in found.items():
        if getattr(array, "dtype", None) == np.dtype("V2"):
            raise ValueError(f"NumPy saved {name} without its dtype; save bfloat16 as .safetensors")
        if getattr(array, "dtype", None) == np.dtype("V1"):
            raise ValueError(f"{name} has an 8-bit type that NumPy saved unnamed. {_CAST_IT}")
    numpy = frameworks.get("numpy")
    arrays = {name: numpy.accept(name, array) for name, array in found.items()}
    shape, sizes = arrays["x"].shape, {a.size for name, a in arrays.items() if name in PARAMETERS}
    # gamma and beta may be for another axis than the last. Each operation checks that again.
    axis = next((axis for axis in reversed(range(len(shape))) if {shape[axis]} == sizes), None)
    for op in (op for op in OPS.values() if not op.has_step):
        _check_layouts(op.given(axis=axis), arrays)
    return {name: a.reshape(-1) if name in PARAMETERS else a for name, a in arrays.items()}


def _check_layouts(op: Op, arrays: Mapping[str, Array]) -> None:
    numpy = frameworks.get("numpy")
    layouts = {name: numpy.layout(array) for name, array in arrays.items() if name in op.inputs}
    arguments.check_layouts(Problem(op, numpy, layouts))
