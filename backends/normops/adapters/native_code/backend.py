"""The backend that `normops.native` returns."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import math
import operator
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from normops.adapters.declaration import IN_PLACE, Declaration, Declared
from normops.adapters.native_code import glue, guards
from normops.adapters.native_code.build import LANGUAGES, Build
from normops.adapters.native_code.calls import Call
from normops.adapters.native_code.glue import STATISTICS, Variant
from normops.adapters.signatures import require_known
from normops.arrays import Array, frameworks
from normops.errors import UnavailableError
from normops.interface import Kernel, Operands, Problem
from normops.operations import PARAMETERS, Op

_GPU_FRAMEWORKS = "cupy", "torch"


def declare(
    sources: Sequence[Path],
    folder: Path,
    statements: Mapping[str, str],
    flags: str | Iterable[str],
    keywords: Mapping[str, Any],
) -> NativeBackend:
    for path in sources:
        if path.suffix not in LANGUAGES:
            raise ValueError(f"a source must end in {', '.join(LANGUAGES)}; got {path.name}")
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
    statements = {direction: text for direction, text in statements.items() if text}
    if not sources or not statements:
        raise ValueError("give a source, and a forward statement, a backward one or both")
    if "forward" not in statements and _words(statements["backward"]) & {*STATISTICS}:
        raise ValueError("the backward reads mean or rstd, so it needs the forward that saves them")
    for name in {"arrays", "devices", "direction"} & keywords.keys():
        raise TypeError(f"native code takes no {name}: that follows from its source and statements")
    build = Build(sources, "", folder, shlex.split(flags) if isinstance(flags, str) else [*flags])
    given = {"dtypes": "float32", "mixed": False, **keywords, "strided": False}
    if build.language == ".cu":
        arrays = next(filter(importlib.util.find_spec, _GPU_FRAMEWORKS), "cupy")
        given |= {"arrays": arrays, "devices": "cuda"}
    return NativeBackend(build, statements, Declaration.of(given))


def _words(text: str) -> set[str]:
    """Those outside comments."""
    return set(re.findall(r"\w+", re.sub(r"//[^\n]*|/\*.*?\*/", " ", text, flags=re.DOTALL)))


def _is_indexed_plainly(problem: Problem) -> bool:
    """Whether row r has the scale and shift in row r / tokens, or all rows have one scale."""
    if "scale" not in problem.layouts:
        return True
    shape, leading = problem.layouts["scale"].shape, problem.x.shape[:-1]
    if problem.op.quantized:
        return math.prod(shape) == 1
    runs = [(*leading[:axis], *[1] * (len(leading) - axis)) for axis in range(len(leading) + 1)]
    return (
        shape[:-1] in runs and problem.layouts.get("shift", problem.layouts["scale"]).shape == shape
    )


class NativeBackend(Declared):
    def __init__(self, build: Build, statements: Mapping[str, str], declared: Declaration) -> None:
        super().__init__(build.sources[0].stem, declared)
        self.directions, self._statements = tuple(statements), statements
        self._cuda = build.language == ".cu"
        if self._cuda:
            self.requires = {declared.arrays: "pip install 'normbench[cuda13]'"}
        self._variants = {
            (direction, dtype, other): Variant(declared.op_in(direction), dtype, other)
            for direction in statements
            for dtype in declared.dtypes
            for other in (dtype, *["float32"] * (declared.mixed and dtype.endswith("16")))
        }
        pairs = [(variant, statements[variant.op.direction]) for variant in self._variants.values()]
        self._build = replace(build, glue=glue.source(pairs, self._cuda))
        self.writes_out = not any(self._in_place(declared.op_in(way)) for way in statements)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded library cannot be pickled."""
        declared, statements = self.declared, self._statements
        return NativeBackend, (replace(self._build), statements, declared), {"name": self.name}

    def prepared(self, parameters: Mapping[str, Any]) -> Declared:
        if not parameters:
            return self
        build = replace(self._build, macros=dict(parameters))
        tuned = NativeBackend(build, self._statements, self.declared)
        texts = [path.read_text(errors="replace") for path in tuned._build.files(False)]
        require_known(self.name, parameters, _words(" ".join([*texts, *self._statements.values()])))
        return tuned

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        if self._cuda and not any(
            re.match("-+(gpu-)?(arch|gencode)", f) for f in self._build.flags
        ):
            return replace(self._build, flags=["-arch=native", *self._build.flags]).load()
        return self._build.load()

    def unavailable(self, device: str) -> str | None:
        """It is compiled here. What the compiler refuses raises an error, even without a GPU."""
        try:
            if reason := super().unavailable(device):
                self._build.unit()
                return f"{self._build.sources[0].name} compiles, but {reason}"
            _ = self._library
        except UnavailableError as error:
            return str(error)
        return None

    def unsupported(self, problem: Problem) -> str | None:
        if reason := super().unsupported(problem):
            return reason
        if not _is_indexed_plainly(problem):
            return "takes one static scale, or a scale and shift for each run of `tokens` rows"
        variant = self._variants.get(self._key(problem))
        if not variant or any(variant.arrays[n] != a.dtype for n, a in problem.layouts.items()):
            stream = ", and a float32 residual stream" * ("residual" in self.declared.op.form)
            return f"takes its parameters all in x's dtype or all in float32{stream}"
        return None

    def _key(self, problem: Problem) -> tuple[str, str, str]:
        given = [problem.layouts[n].dtype for n in problem.op.parameters if n in problem.layouts]
        return problem.op.direction, problem.dtype, next(iter(given), problem.dtype)

    def _in_place(self, op: Op) -> dict[str, str]:
        """For each result that the statement does not name, the operand that it is left in."""
        named = _words(self._statements[op.direction])
        places = {name: IN_PLACE.get(name, "") for name in op.outputs if name not in named}
        return {name: operand for name, operand in places.items() if operand in self.overwrites}

    def _call(self, op: Op, operands: Mapping[str, Array]) -> tuple[Call, Operands]:
        """The call for this layout, and its operands with any that are absent filled in."""
        framework = frameworks.of(operands["x"])
        problem = Problem.of(op, framework, operands)
        variant, found = self._variants[self._key(problem)], self.filled(op, operands)
        for name in (
            n for n in PARAMETERS if found.get(n) is not None and n not in problem.layouts
        ):
            found[name] = framework.dense(found[name], variant.parameter_dtype)
        return self._planned(Problem.of(op, framework, found)), found

    def _planned(self, problem: Problem) -> Call:
        variant = self._variants[self._key(problem)]
        entry = self._library[variant.symbol]
        entry.argtypes, entry.restype = [ctypes.py_object], ctypes.c_char_p
        return Call(entry, variant, replace(problem, op=variant.op), self._in_place(variant.op))

    def _statistics(self, call: Call, operands: Operands, eps: float) -> list[Array]:
        """mean and rstd: unfilled for a forward, and for a backward as the forward leaves them."""
        statistics = call.new_statistics()
        if call.variant.op.direction == "backward" and "forward" in self._statements:
            given = self.forward_operands(call.variant.op, operands)
            forward, given = self._call(self.declared.op_in("forward"), given)
            forward.bind(given, statistics, eps, None)()
        return statistics

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        self.limits.require_eps(eps)
        call, operands = self._call(op, operands)
        return call.bind(operands, self._statistics(call, operands, eps), eps, out)

    def plan(self, problem: Problem) -> Kernel:
        """A forward on all its operands needs nothing prepared, and takes a short cut."""
        op, limits = self.declared.op_in(problem.op.direction), self.limits
        if op.direction == "backward" or self.overwrites or {*op.inputs} != {*problem.layouts}:
            return super().plan(problem)
        call = self._planned(problem)
        enter, statistic, (make, *others) = call.enter, call.statistic, call.allocators.values()
        pick = operator.itemgetter(*op.inputs) if len(op.inputs) > 1 else lambda o: (o["x"],)

        @functools.lru_cache(maxsize=8)
        def start(eps: float) -> tuple[Any, ...]:
            limits.require_eps(eps)
            return None, call.numbers(eps)

        def kernel(operands: Operands, eps: float, out: Array) -> Any:
            results = make() if out is None else out, *[other() for other in others]
            enter((*start(eps), *pick(operands), statistic(), statistic(), *results))
            return results if others else results[0]

        return kernel

    def check_bounds(self, op: Op, operands: Mapping[str, Array], eps: float) -> None:
        if op.direction == "backward" and "forward" in self._statements:
            self.check_bounds(
                self.declared.op_in("forward"), self.forward_operands(op, operands), eps
            )
        call, operands = self._call(op, operands)
        arrays = operands | dict(
            zip(STATISTICS, self._statistics(call, operands, eps), strict=True)
        )
        arrays |= {name: allocate() for name, allocate in call.allocators.items()}
        present = {name: array for name, array in arrays.items() if array is not None}

        def run(copies: Mapping[str, Array]) -> None:
            names = (call.in_place.get(name, name) for name in call.variant.arrays)
            call.enter((None, call.numbers(eps), *map(copies.get, names)))

        if self._cuda:
            guards.with_margins(run, present, call.problem.framework)
        else:
            guards.with_guard_pages(run, present)

    @property
    def source(self) -> object:
        try:
            return self._build.digest.encode()
        except UnavailableError:
            return b""
