"""A function on JAX arrays. It is called as it is, jitted or not, and is waited for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from normops.adapters.declaration import Declared
from normops.adapters.functions import FunctionBackend
from normops.arrays import Array
from normops.errors import UnsupportedError
from normops.interface import Kernel, Operands, Problem
from normops.operations import Op, pack, unpack


class JaxFunction(FunctionBackend):
    waits = True

    def set_threads(self, count: int) -> None:
        """Each call is waited for, so handing it to another thread would only cost time."""
        jax.config.update("jax_cpu_enable_async_dispatch", False)

    def bind(
        self, op: Op, operands: Mapping[str, Array], eps: float, out: Array = None
    ) -> Callable[[], Any]:
        # Unless it is told otherwise, JAX turns float64 into float32.
        wide = any(a is not None and a.dtype == np.float64 for a in operands.values())
        with jax.enable_x64(True) if wide else contextlib.nullcontext():
            call = super().bind(op, operands, eps, out)

        def finished() -> Any:
            returned = call()
            for result in returned if type(returned) in (tuple, list) else (returned,):
                if hasattr(result, "block_until_ready"):
                    result.block_until_ready()
            return returned

        return jax.enable_x64(True)(finished) if wide else finished

    def plan(self, problem: Problem) -> Kernel:
        kernel = Declared.plan(self, problem)
        return lambda *call: pack([np.array(result) for result in unpack(kernel(*call))])

    def _converted(self, operands: Operands) -> Operands:
        return jax.device_put(operands, jax.devices("cpu")[0])  # type: ignore[no-any-return]

    def _derived_backward(
        self, op: Op, operands: Mapping[str, Array], eps: float
    ) -> Callable[[], Any]:
        """The forward's vector-Jacobian product, jitted."""
        forward = self.declared.op_in("forward")
        given = self.forward_operands(op, operands)
        for name in given:  # JAX gives the gradient only of a parameter that is there.
            if given[name] is None:
                like = given["x"]
                width = like.shape[-1 if op.axis is None else op.axis]
                given[name] = np.full(width, forward.neutral(name), like.dtype)

        def results(arrays: Operands) -> tuple[Array, ...]:
            returned = self._bound(forward, arrays, eps)()
            return tuple(returned) if isinstance(returned, list) else unpack(returned)

        given = self._converted(given)
        try:
            _, pullback = jax.vjp(results, given)
        except Exception as error:
            results(given)  # If this fails too, that is the fault.
            cause = str(error).partition("\n")[0]
            raise UnsupportedError(f"JAX gives no gradient: {cause}") from error
        incoming = self._converted({n: operands[n] for n in ("dy", "dresidual") if n in op.inputs})
        upstream = incoming["dy"], *[incoming.get("dresidual")] * op.fused
        wanted = "residual" if op.fused else "x", *(name[1:] for name in op.outputs[1:])

        # x and the residual must get the same gradient. If they do not, dx holds half of each.
        (found,) = pullback(upstream)
        of_x, dx = np.asarray(found["x"]), np.asarray(found[wanted[0]])
        agree = np.array_equal(of_x.astype("f8"), dx.astype(of_x.dtype).astype("f8"), True)

        def gradients(pullback: Any, upstream: tuple[Array, ...]) -> Any:
            (found,) = pullback(upstream)
            dx, *sums = (found[name] for name in wanted)
            return pack([dx if agree else dx.at[..., 1::2].set(found["x"][..., 1::2]), *sums])

        compiled = jax.jit(gradients).lower(pullback, upstream).compile()
        return lambda: compiled(pullback, upstream)
