"""Calls a compiled function, in as few steps of Python as that can take."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from normops import pool
from normops.adapters.native_code.glue import STATISTICS, Variant
from normops.arrays import Array, dtype_named
from normops.interface import Operands, Problem


class Call:
    """One function of the library, for operands of one layout."""

    def __init__(
        self, entry: Any, variant: Variant, problem: Problem, in_place: Mapping[str, str]
    ) -> None:
        self.variant, self.problem, self.in_place = variant, problem, in_place
        self.enter = entry if problem.x.device == "cpu" else _on_a_gpu(entry, problem)
        self.statistic = self._allocator((problem.rows,), variant.arrays["mean"], False)
        self.allocators = {
            name: self._allocator(shape, variant.arrays[name], variant.op.operand(name).like_x)
            for name, (shape, _) in problem.results().items()
            if name not in in_place
        }

    def _allocator(self, shape: tuple[int, ...], dtype: str, aligned: bool) -> Callable[[], Array]:
        """Rows start on a cache line however few they are, as torch's do."""
        if aligned and self.problem.x.device == "cpu":
            return pool.aligned_allocator(shape, dtype_named(dtype))
        return self.problem.framework.allocator(shape, dtype, self.problem.x.device)

    def numbers(self, eps: float) -> Array:
        problem = self.problem
        batches = math.prod(problem.layouts.get("scale", problem.x).shape[:-1])
        tokens = problem.rows // batches if problem.rows else 1
        return np.array([problem.rows, problem.width, problem.inner, eps, tokens], np.float64)

    def new_statistics(self) -> list[Array]:
        found = [self.statistic() for _ in STATISTICS]
        for array in found:
            array[...] = math.nan
        return found

    def bind(
        self, operands: Operands, statistics: Sequence[Array], eps: float, out: Array
    ) -> Callable[[], Any]:
        op, enter = self.variant.op, self.enter
        start = None, self.numbers(eps), *map(operands.get, op.inputs), *statistics
        given = {name: operands[operand] for name, operand in self.in_place.items()}
        given |= {} if out is None else {op.outputs[0]: out}
        makers = [self.allocators[n] if n not in given else _giving(given[n]) for n in op.outputs]
        if len(makers) == 1:
            (make,) = makers

            def one_result() -> Array:
                enter((*start, result := make()))
                return result

            return one_result

        def several_results() -> tuple[Array, ...]:
            enter(start + (results := tuple([make() for make in makers])))
            return results

        return several_results


def _giving(array: Array) -> Callable[[], Array]:
    return lambda: array


def _on_a_gpu(entry: Any, problem: Problem) -> Callable[[tuple[Any, ...]], None]:
    framework = problem.framework
    stream = framework.stream(problem.x.device)

    def enter(call: tuple[Any, ...]) -> None:
        addresses = [0 if array is None else framework.address(array) for array in call[2:]]
        if error := entry((*call[:2], np.array([*addresses, stream()], np.uint64))):
            raise RuntimeError(f"CUDA: {error.decode()}")

    return enter
