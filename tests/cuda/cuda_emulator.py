"""Executes the CUDA kernels on the CPU, for tests only: the same source, planner and packing."""

import ctypes
import functools
import math
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np

from normops.arrays import dtype_named
from normops.arrays.numpy_arrays import NumpyArrays
from normops.interface import Backend, Problem
from normops.kernels.cuda import calls
from normops.kernels.cuda import job as packing
from normops.kernels.cuda.planner import Limits
from normops.operations import OP_NAMES, OPTIONS

KERNELS = Path(calls.__file__).with_name("source")
SUPPORT = Path(__file__).with_name("emulator")
SMALL_GPU = Limits(multiprocessors=2, shared_bytes=227 << 10)
"""So few multiprocessors that small inputs give each block many rounds."""

_COMPILE = [
    *("g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique"),
    *(["-march=native"] if platform.machine() == "x86_64" else []),
]


class KernelFault(AssertionError):
    """The kernel did what a GPU does not allow, or left part of a result unwritten."""


class Library:
    """The kernels, compiled in `folder` when first needed. `edit` is (file, old, new)."""

    def __init__(self, folder, edit=None):
        self.folder = folder
        shutil.copytree(KERNELS, folder, dirs_exist_ok=True)
        shutil.copytree(SUPPORT, folder, dirs_exist_ok=True)
        if edit:
            name, old, new = edit
            text = (folder / name).read_text()
            assert text.count(old) == 1, f"{name} does not have {old!r} once"
            (folder / name).write_text(text.replace(old, new))
        self.runtime = self._build("runtime.so", "runtime.cpp", "-O2")
        self.runtime.launch.restype = ctypes.c_char_p
        self.entry = functools.cache(self._entry)

    def _entry(self, variant):
        source = self.folder / f"{variant}.cpp"
        source.write_text(
            f'#include "{variant.kernel}.cu"\n'
            f'extern "C" void run(const Job* job) {{ {variant.entry}(*job); }}\n'
        )
        options = *variant.definitions, str(self.folder / "runtime.so"), "-Wl,-Bsymbolic"
        return self._build(f"{variant}.so", source.name, *options).run

    def _build(self, name, *arguments):
        done = subprocess.run(
            [*_COMPILE, *arguments, "-o", name], cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return ctypes.CDLL(str(self.folder / name))


class Memory(NumpyArrays):
    """NumPy arrays that stand for device memory. New ones are aligned, and hold NaN."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def allocator(self, shape, dtype, device):
        size = math.prod(shape) * dtype_named(dtype).itemsize

        def allocate():
            buffer = np.full(size + 256, 0xFF, np.uint8)
            return np.ndarray(shape, dtype_named(dtype), buffer, -buffer.ctypes.data % 256)

        return allocate

    def address(self, array):
        self.seen.append(array)
        return super().address(array)


class Emulated(Backend):
    """The cupy backend with the CPU for its GPU.

    `launched` collects the variants that ran, and `passes` says how many times the last call
    read each input.
    """

    name = "emulated"
    ops, options = OP_NAMES, OPTIONS
    writes_out = True

    def __init__(self, library, seed=0, limits=SMALL_GPU):
        self.library, self.hardware, self.launched = library, limits, set()
        self.rng, self.memory = np.random.default_rng(seed), Memory()

    def plan(self, problem):
        return calls.plan(Problem(problem.op, self.memory, problem.layouts), self)

    def runner(self, schedule, problem):
        pack, inputs = packing.packer(problem.op, problem.layouts), len(problem.layouts)
        allocate = self.memory.allocator((-(-schedule.scratch_bytes // 8),), "float64", "cpu")

        def run(addresses, eps):
            arrays, self.memory.seen = self.memory.seen[-np.count_nonzero(addresses) :], []
            scratch = allocate()
            written = [np.zeros(array.nbytes, np.uint8) for array in (*arrays[inputs:], scratch)]
            flags = [0] * inputs + [each.ctypes.data for each in written]
            regions = [
                (*np.lib.array_utils.byte_bounds(array), flag)
                for array, flag in zip((*arrays, scratch), flags, strict=True)
            ]
            jobs = [
                pack(*addresses, scratch.ctypes.data, eps, each.job.pack())
                for each in schedule.launches
            ]
            pairs = zip(schedule.launches, jobs, strict=True)
            read = sum(self.launch(launch, job, regions) for launch, job in pairs)
            names = [name for name in packing.inputs(problem.op) if name in problem.layouts]
            self.passes = {name: read[i] / arrays[i].nbytes for i, name in enumerate(names)}
            if not all(each.all() for each in written[:-1]):
                raise KernelFault("part of a result is never written")

        return run

    def launch(self, launch, job, regions, first_block=0):
        """Returns the bytes read from each region.

        A region is the start, the end and the flags (0 for an input) of an array. With no
        regions, any address may be used.
        """
        assert launch.threads <= launch.variant.threads
        assert launch.shared_bytes <= self.hardware.shared_bytes
        self.launched.add(launch.variant)
        table = np.array([(*region, 0) for region in regions], np.uint64).reshape(-1, 4)
        fault = self.library.runtime.launch(
            self.library.entry(launch.variant),
            job,
            *(first_block, launch.blocks, launch.threads, ctypes.c_size_t(launch.shared_bytes)),
            *(ctypes.c_void_p(table.ctypes.data), ctypes.c_size_t(len(table))),
            int(self.rng.integers(1, 2**31 - 1)),
        )
        if fault:
            raise KernelFault(f"{launch.variant}: {fault.decode()}")
        return table[:, 3]
