"""The two-pass formula, differentiated by JAX and compiled by XLA for the CPU.

JAX has no fused operator, and `jax.nn.standardize` loses the variance of offset rows.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from normops.arrays import Array, accumulator
from normops.interface import Kernel, Problem, Wrapper
from normops.operations import Op, pack, unpack

# By default XLA may skip the rounding of a fused sum.
_OPTIONS = {"xla_allow_excess_precision": False}


class JaxBackend(Wrapper):
    requires: Mapping[str, str] = dict.fromkeys(("jax", "jaxlib"), "pip install 'normbench[peers]'")
    waits = True
    by_default = False

    def set_threads(self, count: int) -> None:
        """JAX reads both settings once, at its first use in a process."""
        os.environ["PJRT_NPROC"] = str(count)
        import jax

        jax.config.update("jax_cpu_enable_async_dispatch", False)  # Each call is waited for.

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        import jax

        x, gamma = operands["x"], operands.get("gamma")
        if op.direction == "forward":
            given = x, operands.get("residual"), gamma, operands.get("beta")
        else:
            gamma = np.ones(x.shape[-1], x.dtype) if gamma is None else gamma
            given = x, operands["dy"], gamma, operands.get("dresidual")
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            # JAX has no strided arrays. Those stay as they are, and each call copies them.
            arguments = [
                jax.device_put(a) if a is not None and a.flags.c_contiguous else a for a in given
            ]
            if op.direction == "backward":
                arguments[0] = _jitted(_pullback, op, eps)(arguments[0], arguments[2])
            function = _jitted(_forward if op.direction == "forward" else _backward, op, eps)
            compiled = function.lower(*arguments).compile()

        def call() -> Any:
            results = compiled(*arguments)
            (results[0] if type(results) is tuple else results).block_until_ready()
            return results

        strided = any(isinstance(a, np.ndarray) for a in arguments)
        return jax.enable_x64(True)(call) if strided else call

    def plan(self, problem: Problem) -> Kernel:
        kernel = super().plan(problem)
        return lambda *call: pack([np.array(result) for result in unpack(kernel(*call))])


@functools.lru_cache(maxsize=64)
def _jitted(function: Callable[..., Any], op: Op, eps: float) -> Any:
    import jax

    return jax.jit(functools.partial(function, op, eps), compiler_options=_OPTIONS)


def _normalise(op: Op, eps: float, x: Array, gamma: Array, beta: Array) -> Array:
    import jax
    from jax.ad_checkpoint import checkpoint_name

    wide = x.astype(accumulator(*(a.dtype.name for a in (x, gamma, beta) if a is not None)))
    if op.centred:
        wide -= checkpoint_name(wide.mean(-1, keepdims=True), "statistic")
    variance = checkpoint_name((wide * wide).mean(-1, keepdims=True), "statistic")
    y = wide * jax.lax.rsqrt(variance + eps)
    y = y if gamma is None else y * gamma.astype(y.dtype)
    y = y if beta is None else y + beta.astype(y.dtype)
    return y.astype(x.dtype)


def _forward(op: Op, eps: float, x: Array, residual: Array, gamma: Array, beta: Array) -> Any:
    if not op.fused:
        return _normalise(op, eps, x, gamma, beta)
    total = x + residual
    return _normalise(op, eps, total, gamma, beta), total


def _pullback(op: Op, eps: float, x: Array, gamma: Array) -> Any:
    """The backward function, holding x and each row's statistics as torch's does."""
    import jax

    policy = jax.checkpoint_policies.save_only_these_names("statistic")
    forward = functools.partial(_normalise, op, eps)
    beta = jax.numpy.zeros_like(gamma) if op.centred else None
    return jax.vjp(jax.checkpoint(forward, policy=policy, prevent_cse=False), x, gamma, beta)[1]


def _backward(op: Op, eps: float, pullback: Any, dy: Array, gamma: Array, dresidual: Array) -> Any:
    dx, *sums = pullback(dy)[: len(op.outputs)]
    return dx + dresidual if op.fused else dx, *sums
