"""The time of one LayerNorm call through each way into the library, against torch.

python benchmarks/ways_in.py [--shape 1x1x768]... [--threads N] [--seconds S]
"""

from __future__ import annotations

import argparse
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from terms import reuse_freed_memory
from torch.nn import functional

import normops

EPS = 1e-5
SHAPES = ["1x1x768", "1x128x768", "8x512x768"]
BURST_SECONDS = 0.002


@dataclass(frozen=True)
class Way:
    name: str
    ours: Callable[[], object]
    rival: Callable[[], object]
    grad: bool = False
    rival_name: str = "torch"


class _Nothing(torch.autograd.Function):
    """Saves and allocates what any LayerNorm written in Python must, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, *operands: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*operands)
        return torch.empty_like(operands[0])

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


_nothing: Callable[..., Any] = _Nothing.apply


class _EmptyLayer(torch.nn.LayerNorm):
    def forward(self, input: torch.Tensor) -> Any:
        return _nothing(input, self.weight, self.bias)


def ways(shape: tuple[int, ...]) -> list[Way]:
    width = shape[-1:]
    x, dy, out = torch.randn(shape), torch.randn(shape), torch.empty(shape)
    gamma, beta, leaf = torch.randn(width), torch.randn(width), x.clone().requires_grad_()
    nx, ngamma, nbeta, nout = (np.array(tensor.numpy()) for tensor in (x, gamma, beta, out))
    layers = normops.nn.LayerNorm, torch.nn.LayerNorm, _EmptyLayer
    ours, theirs, empty = (layer(shape[-1]) for layer in layers)

    def function() -> object:
        return functional.layer_norm(x, width, gamma, beta, EPS)

    def step(layer: torch.nn.Module) -> Callable[[], object]:
        inputs = (leaf, *layer.parameters())
        return lambda: torch.autograd.grad(layer(leaf), inputs, dy)

    against_torch = [
        Way("NumPy", lambda: normops.layer_norm(nx, ngamma, nbeta, EPS), function),
        Way("NumPy, out=", lambda: normops.layer_norm(nx, ngamma, nbeta, EPS, out=nout), function),
        Way("tensors", lambda: normops.layer_norm(x, gamma, beta, EPS), function),
        Way("tensors, out=", lambda: normops.layer_norm(x, gamma, beta, EPS, out=out), function),
        Way("module, no_grad", lambda: ours(x), lambda: theirs(x)),
        Way("module, recorded", lambda: ours(leaf), lambda: theirs(leaf), True),
        Way("module, with backward", step(ours), step(theirs), True),
    ]
    if x.numel() > shape[-1]:  # Beyond one row, the kernel outweighs autograd's own cost.
        return against_torch
    return [
        *against_torch,
        Way("module, recorded", lambda: ours(leaf), lambda: empty(leaf), True, "empty Function"),
        Way("module, with backward", step(ours), step(empty), True, "empty Function"),
    ]


def measure(way: Way, seconds: float) -> list[list[float]]:
    """Microseconds per call of ours and of the rival, from short alternating bursts."""
    calls = way.ours, way.rival
    samples: list[list[float]] = [[], []]
    with torch.set_grad_enabled(way.grad):
        once = max(min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
        count = max(1, round(BURST_SECONDS / once))
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            for side in (0, 1, 1, 0):
                calls[side]()
                samples[side].append(timeit.timeit(calls[side], number=count) / count * 1e6)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", help="such as 8x512x768")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=1.0, help="for each row")
    parser.add_argument("--best", action="store_true", help="minima, for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    normops.set_num_threads(options.threads)
    summarise: Callable[[list[float]], float] = min if options.best else statistics.median
    for text in options.shape or SHAPES:
        title = f"{text}, float32, threads: {options.threads}"
        table = Table("way in", "us", "rival", "its us", "our time / its", title=title)
        for way in ways(tuple(map(int, text.split("x")))):
            ours, rival = map(summarise, measure(way, options.seconds))
            ratio = f"{ours / rival:.2f}"
            table.add_row(way.name, f"{ours:,.2f}", way.rival_name, f"{rival:,.2f}", ratio)
        Console().print(table)


if __name__ == "__main__":
    reuse_freed_memory()
    main()
