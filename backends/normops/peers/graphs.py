"""What the inference runtimes share: they compile a graph with gamma and beta as constants."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from normops.arrays import DTYPES, Array
from normops.interface import Problem, Wrapper
from normops.operations import Op
from normops.runtime.threads import get_num_threads


@dataclass(frozen=True)
class Graph:
    """Everything that a compiled model depends on."""

    op: Op
    shape: tuple[int, ...]
    dtype: str
    eps: float
    gamma: bytes
    beta: bytes | None
    threads: int

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.op.inputs[: 1 + self.op.fused]

    @property
    def constants(self) -> dict[str, Array]:
        given = {"gamma": self.gamma, "beta": self.beta}
        return {name: np.frombuffer(v, DTYPES[self.dtype]) for name, v in given.items() if v}


class GraphBackend(Wrapper):
    """Constants let a runtime pack gamma and beta in advance and fuse them, as in a model."""

    directions = ("forward",)
    by_default = False

    def __init__(self) -> None:
        self._threads: int | None = None
        self._compiled = functools.lru_cache(maxsize=8)(self.compile)

    @abstractmethod
    def compile(self, graph: Graph) -> Any:
        """The runtime's executable form of `graph`."""

    @abstractmethod
    def call(self, compiled: Any, graph: Graph, inputs: list[Array]) -> Callable[[], Any]:
        """A function that runs it on `inputs`, and returns new arrays."""

    def unsupported(self, problem: Problem) -> str | None:
        if problem.has_mixed_dtypes:
            return "takes gamma and beta in x's dtype only"
        return super().unsupported(problem)

    def set_threads(self, count: int) -> None:
        self._threads = count

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        x, gamma, beta = operands["x"], operands.get("gamma"), operands.get("beta")
        graph = Graph(
            op,
            x.shape,
            x.dtype.name,
            eps,
            (np.ones(x.shape[-1], x.dtype) if gamma is None else gamma).tobytes(),
            None if beta is None else beta.tobytes(),
            self._threads or get_num_threads(),
        )
        return self.call(self._compiled(graph), graph, [operands[name] for name in graph.inputs])
