"""Plans a problem: chooses a variant, loads it, and makes the kernel that launches it."""

from __future__ import annotations

from normops.arrays import Layout
from normops.interface import Kernel, Problem
from normops.kernels import composed, quick_keys
from normops.kernels.numba import planner, self_test
from normops.kernels.numba.launcher import launcher
from normops.kernels.preparation import densifying, is_scattered
from normops.operations import PARAMETERS
from normops.runtime import loader


def plan(problem: Problem) -> Kernel:
    quick_keys.install()
    if problem.op.has_step and problem.op.direction == "backward":
        return composed.plan(problem, plan)
    scattered = is_scattered(problem)

    def must_be_dense(name: str, layout: Layout) -> bool:
        return scattered or name in PARAMETERS

    return densifying(problem, _plan, must_be_dense)


def _plan(problem: Problem) -> Kernel:
    variant = planner.choose_variant(problem)
    compiled = loader.load(variant.module, variant, self_test.passes)
    return launcher(problem, planner.schedule(problem, variant), compiled)
