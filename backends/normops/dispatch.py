"""Takes a call to its kernel.

The first call of each form is checked and planned. Later ones find their kernel by a key
made of the operands' types, shapes, strides and dtypes, and skip what cannot have changed.
Only arrays whose memory holds their values have a key, so no other reaches a kernel unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from math import inf
from sys import modules
from typing import Any

from numpy import ndarray

from normops import arguments, frameworks, lazy, registry
from normops.errors import UnavailableError, UnsupportedError
from normops.frameworks import Framework
from normops.interface import Backend
from normops.ops import PARAMETERS, Array, Kernel, Op, Problem

MAX_PLANS = 4096
NO_SIGNATURE = KeyError, RuntimeError, TypeError
_plans: dict[Hashable, Kernel] = {}
_signatures: dict[type, Callable[[Array], Hashable]] = {}


def signature(*arrays: Array) -> Hashable:
    """A key for the layouts. Raises one of `NO_SIGNATURE` unless all arrays are plain or None."""
    return tuple([a is None or _signatures[type(a)](a) for a in arrays])


fingerprint: Callable[..., Hashable] = signature
"""The Numba backend puts a compiled form here, which is empty for arrays it does not know."""


def run(
    op: Op,
    x: Any,
    b: Any,
    c: Any,
    d: Any,
    eps: float,
    ndims: int,
    out: Any,
    backend: str | Backend | None,
    for_torch: bool = False,
) -> Any:
    """Run `op` on the four operands of `op.slots`.

    `for_torch` is for autograd and the custom operators. They have dealt with torch's modes
    already, and their results must be ordinary tensors.
    """
    if type(eps) is not float or not 0.0 <= eps < inf:
        eps = arguments.check_eps(eps)
    if type(ndims) is not int:
        ndims = arguments.check_ndims(ndims)
    torch = modules.get("torch")
    try:
        compiling = torch is not None and torch.compiler.is_dynamo_compiling()
        on_tensors = type(x) is not ndarray and torch is not None and isinstance(x, torch.Tensor)
    except AttributeError:  # Another thread is still importing torch.
        compiling = on_tensors = False
    if compiling:
        return through_torch(op, x, b, c, d, eps, ndims, out, backend)
    if on_tensors and not for_torch:
        modes = lazy.import_module("normops.modes")  # It imports torch.
        if modes.intercepted(x, b, c, d, out):
            return through_torch(op, x, b, c, d, eps, ndims, out, backend)
        if modes.has_function_mode() and backend is None:
            with modes.without_default_device():
                return run(op, x, b, c, d, eps, ndims, out, backend)
    key: Hashable
    try:
        layouts = fingerprint(x, b, c, d, out) or signature(x, b, c, d, out)
        key = op, ndims, backend, for_torch, layouts
        kernel = _plans.get(key)
    except NO_SIGNATURE:  # A list, a sparse tensor, an odd `backend`.
        key = kernel = None
    if kernel is None:
        return _first_call(op, (x, b, c, d), eps, ndims, out, backend, for_torch, key)
    return kernel(x, b, c, d, eps, out)


def through_torch(*call: Any) -> Any:
    """`run`, in a form that torch's tracers, transforms and tensor subclasses can follow."""
    if not modules["torch"].compiler.is_dynamo_compiling():  # Dynamo can trace a plain import.
        lazy.import_module("normops.custom_ops")
    from normops import custom_ops

    return custom_ops.run(*call)


def _first_call(
    op: Op,
    values: tuple[Any, ...],
    eps: float,
    ndims: int,
    out: Any,
    backend: str | Backend | None,
    for_torch: bool,
    key: Hashable,
) -> Any:
    arguments.check_backend(backend)
    framework, operands = arguments.accept(op, values)
    x, b, c, d = accepted = [operands.get(name) for name in op.slots]
    if any(map(framework.is_opaque, (*accepted, out))):
        return through_torch(op, x, b, c, d, eps, ndims, out, backend)
    if any(new is not old for new, old in zip(accepted, values, strict=True)):
        return run(op, x, b, c, d, eps, ndims, out, backend, for_torch)
    if out is not None:
        plain = arguments.accept_out(out, framework, framework.layout(x))
        if plain is not out:  # A subclass, such as a memmap, or a negated view.
            out[...], *others = unpack(run(op, x, b, c, d, eps, ndims, plain, backend))
            return pack([out, *others])

    kernel = plan(op, operands, ndims, out, backend, for_torch)
    if key is not None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        _plans[key] = kernel
    return kernel(x, b, c, d, eps, out)


def plan(
    op: Op,
    operands: Mapping[str, Array],
    ndims: int,
    out: Array,
    backend: str | Backend | None,
    ordinary: bool,
) -> Kernel:
    """The kernel for all calls whose arrays are plain, and laid out like these."""
    framework = frameworks.of(operands["x"])
    _signatures.update(framework.signatures)
    problem = Problem.of(op, framework, operands, ordinary)
    arguments.check_shapes(problem.layouts, ndims)
    chosen = _choose(backend, problem.x.device.partition(":")[0])
    dense_out = out is not None and framework.layout(out).contiguous
    direct, transparent = True, chosen.differentiable and op.direction == "forward"
    if 0 in problem.x.shape:
        kernel, transparent = _empty(problem, ndims), False
    elif ndims > 1 or any(len(problem.layouts[p].shape) > 1 for p in PARAMETERS if p in operands):
        kernel = _flattening(problem, ndims, backend)
        direct = ndims == 1 or dense_out
    else:
        kernel = _planned(chosen, problem, operands)
        direct = chosen.writes_out and dense_out
    if not transparent:
        kernel = _differentiable(kernel, problem, ndims, backend)
    return kernel if out is None else _into_out(kernel, problem, direct)


def _differentiable(
    kernel: Kernel, problem: Problem, ndims: int, backend: str | Backend | None
) -> Kernel:
    """On tensors, autograd records the call, and the same backend computes its gradient."""
    if problem.framework.name != "torch":
        return kernel
    lazy.import_module("normops.autograd")
    from normops import autograd, gradients

    return autograd.differentiable(kernel, gradients.Call(problem.op, ndims, backend))


def _choose(backend: str | Backend | None, device: str) -> Backend:
    if backend is None and device not in registry.DEFAULTS:
        raise UnsupportedError(f"x must be on {' or '.join(registry.DEFAULTS)}, not on {device}")
    if not isinstance(backend, Backend):
        backend = registry.get(registry.DEFAULTS[device] if backend is None else backend)
    if reason := backend.unavailable(device if device in backend.devices else backend.devices[0]):
        raise UnavailableError(f"backend {backend.name!r} is unavailable: {reason}")
    return backend


def _planned(backend: Backend, problem: Problem, operands: Mapping[str, Array]) -> Kernel:
    if reason := backend.unsupported(problem):
        raise UnsupportedError(f"backend {backend.name!r} {reason}")
    ours = problem.framework
    if ours.name in backend.frameworks:
        return backend.plan(problem)
    theirs = frameworks.get(backend.frameworks[0])
    views = {name: frameworks.share(a, ours, theirs) for name, a in operands.items()}
    kernel = backend.plan(Problem.of(problem.op, theirs, views))
    return _sharing(kernel, ours, theirs, problem.ordinary)


def _sharing(kernel: Kernel, ours: Framework, theirs: Framework, ordinary: bool) -> Kernel:
    """Runs a kernel on views in its own framework."""

    def shared(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        x, b, c, d, out = (frameworks.share(a, ours, theirs) for a in (x, b, c, d, out))
        results = [frameworks.share(r, theirs, ours) for r in unpack(kernel(x, b, c, d, eps, out))]
        return pack([ours.dense(r, ours.layout(r).dtype) for r in results] if ordinary else results)

    return shared


def _empty(problem: Problem, ndims: int) -> Kernel:
    """No elements: nothing to compute, and sums over no rows are zero."""
    allocators = problem.allocators(ndims)

    def kernel(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        results = [allocate() for allocate in allocators]
        for result in results:
            result[...] = 0
        return pack(results)

    return kernel


def _flattening(problem: Problem, ndims: int, backend: str | Backend | None) -> Kernel:
    """Merges the normalised axes into one, and drops gamma's and beta's leading ones."""
    op, flat = problem.op, (*problem.x.shape[:-ndims], -1)
    shapes = [shape for shape, _ in problem.results(ndims)]
    last = (-1,) if op.slots[3] in PARAMETERS else flat
    reshape, for_torch = problem.framework.reshape, problem.ordinary

    def kernel(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        c = c if c is None else c.reshape(-1)
        d = d if d is None else d.reshape(last)
        if ndims == 1 and op.direction == "forward":
            return run(op, x, b, c, d, eps, 1, out, backend, for_torch)
        x, b, out = (a if a is None else a.reshape(flat) for a in (x, b, out))
        results = unpack(run(op, x, b, c, d, eps, 1, out, backend, for_torch))
        return pack([reshape(r, shape) for r, shape in zip(results, shapes, strict=True)])

    return kernel


def _into_out(kernel: Kernel, problem: Problem, direct: bool) -> Kernel:
    """Checks what can differ from call to call, and copies unless the kernel writes `out`."""
    framework, slots, single = problem.framework, problem.op.slots, len(problem.op.outputs) == 1
    overlap, tracks_gradient = framework.overlap, framework.tracks_gradient
    empty = 0 in problem.x.shape

    def into_out(x: Array, b: Array, c: Array, d: Array, eps: float, out: Array) -> Any:
        for slot, operand in enumerate((x, b, c, d)):
            if operand is None:
                continue
            if tracks_gradient(operand):
                raise ValueError(f"out must be None, because {slots[slot]} requires a gradient")
            if not empty and overlap(out, operand):
                raise ValueError(f"out must not share memory with {slots[slot]}")
        framework.check_writable(out)
        results = kernel(x, b, c, d, eps, out if direct else None)
        if not direct:
            out[...] = results if single else results[0]
        return out if single else (out, *results[1:])

    return into_out


def unpack(results: Any) -> tuple[Array, ...]:
    """A kernel's results as a tuple."""
    return results if isinstance(results, tuple) else (results,)


def pack(results: list[Array]) -> Any:
    """Results as a kernel returns them."""
    return results[0] if len(results) == 1 else tuple(results)
