"""Takes a call to its kernel.

The first call of each form is checked and planned. Later ones find their kernel by a key made of
the options and the operands' layouts, and skip what cannot have changed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import inf
from typing import Any

from normops import registry
from normops.arrays import Array, frameworks, keys
from normops.dispatch import arguments, views
from normops.errors import UnavailableError, UnsupportedError
from normops.interface import Backend, Kernel, Operands, Problem
from normops.operations import Op, pack, unpack

MAX_PLANS = 4096
_plans: dict[Hashable, Kernel] = {}


@dataclass(frozen=True, eq=False)
class Route:
    """What a framework adds to its calls. `normops.pytorch` has routes for autograd."""

    ordinary: bool = False
    """Whether results must come from the framework's own allocator."""
    record: Callable[[Kernel, Op, str | Backend | None], Kernel] | None = None
    """Wraps a kernel that the framework cannot differentiate."""
    divert: Callable[..., Any] | None = None
    """Takes over, with `run`'s arguments, if only the framework can get at an operand's values."""


DIRECT = Route()


def run(
    op: Op,
    operands: Operands,
    eps: float,
    options: tuple[Any, ...],
    out: Any,
    backend: str | Backend | None,
    route: Route = DIRECT,
) -> Any:
    """Run `op`. `options` has a value for each of `op.keywords`."""
    if type(eps) is not float or not 0.0 <= eps < inf:
        eps = arguments.check_eps(eps)
    key: Hashable
    try:
        layouts = keys.fingerprint(op.inputs, operands, out, options) or keys.signature(
            op.inputs, operands, out, options
        )
        key = op, options, backend, route, layouts
        kernel = _plans.get(key)
    except keys.NO_KEY:  # A list, a sparse tensor, an odd `backend`.
        key = kernel = None
    if kernel is None:
        return _first_call(op, operands, eps, options, out, backend, route, key)
    return kernel(operands, eps, out)


quickest: Callable[..., Any] = run
"""`run`, or once the CPU kernels are loaded a compiled form of it. That needs `route` given."""


def _first_call(
    op: Op,
    given: Operands,
    eps: float,
    options: tuple[Any, ...],
    out: Any,
    backend: str | Backend | None,
    route: Route,
    key: Hashable,
) -> Any:
    global quickest
    arguments.check_backend(backend)
    form = arguments.in_form(op, options)
    framework, operands = arguments.accept(op, given)
    if route.divert and any(map(framework.is_opaque, (*operands.values(), out))):
        return route.divert(op, operands, eps, form.values, out, backend)
    converted = any(operands[name] is not given.get(name) for name in operands)
    if converted or list(map(type, options)) != list(map(type, form.values)):
        return run(op, operands, eps, form.values, out, backend, route)
    if out is not None:
        plain = arguments.accept_out(out, framework, framework.layout(operands["x"]), form)
        if plain is not out:  # A subclass, such as a memmap, or a negated view.
            out[...], *others = unpack(run(op, operands, eps, options, plain, backend, route))
            return pack([out, *others])

    kernel = plan(form, operands, out, backend, route)
    if key is not None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[key] = kernel
        quickest = keys.shortcut(_plans, run) if keys.shortcut else run
    return kernel(operands, eps, out)


def plan(
    op: Op, operands: Operands, out: Array, backend: str | Backend | None, route: Route
) -> Kernel:
    """The kernel for all calls whose arrays are plain, and laid out like these."""
    framework = frameworks.of(operands["x"])
    keys.signatures.update(framework.signatures)
    problem = Problem.of(op, framework, operands, route.ordinary)
    arguments.check_layouts(problem)
    chosen = _choose(backend, problem.x.device.partition(":")[0])
    if 0 in problem.x.shape:
        kernel, writes_out, transparent = _empty(problem), False, False
    else:
        kernel, writes_out = views.planned(chosen, problem, operands, out)
        transparent = chosen.differentiable and op.direction == "forward"
    if route.record and not transparent:
        kernel = route.record(kernel, op, backend)
    return kernel if out is None else _into_out(kernel, problem, writes_out)


def _choose(backend: str | Backend | None, device: str) -> Backend:
    if backend is None and device not in registry.DEFAULTS:
        raise UnsupportedError(f"x must be on {' or '.join(registry.DEFAULTS)}, not on {device}")
    if not isinstance(backend, Backend):
        backend = registry.get(registry.DEFAULTS[device] if backend is None else backend)
    if reason := backend.unavailable(device if device in backend.devices else backend.devices[0]):
        raise UnavailableError(f"backend {backend.name!r} is unavailable: {reason}")
    return backend


def _empty(problem: Problem) -> Kernel:
    """No elements: nothing to compute, and sums over no rows are zero."""
    allocators = problem.allocators()

    def kernel(operands: Operands, eps: float, out: Array) -> Any:
        results = [allocate() for allocate in allocators]
        for result in results:
            result[...] = 0
        return pack(results)

    return kernel


def _into_out(kernel: Kernel, problem: Problem, direct: bool) -> Kernel:
    """Checks what can differ from call to call, and copies unless the kernel writes `out`."""
    framework, present = problem.framework, tuple(problem.layouts)
    overlap, tracks_gradient = framework.overlap, framework.tracks_gradient
    empty, single = 0 in problem.x.shape, len(problem.op.outputs) == 1

    def into_out(operands: Operands, eps: float, out: Array) -> Any:
        for name in present:
            operand = operands[name]
            if tracks_gradient(operand):
                raise ValueError(f"out must be None, because {name} requires a gradient")
            if not empty and overlap(out, operand):
                raise ValueError(f"out must not share memory with {name}")
        framework.check_writable(out)
        results = kernel(operands, eps, out if direct else None)
        if not direct:
            with framework.on(problem.x.device):
                out[...] = results if single else results[0]
        return out if single else (out, *results[1:])

    return into_out
