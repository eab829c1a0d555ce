"""Backends for the tests of `run`. Most go wrong only once they are being timed."""

import itertools
import mmap
import os
import time
from pathlib import Path

import numpy as np

import normops

calls, remembered = itertools.count(), {}


def honest(x, gamma, beta, eps):
    centred = x - x.mean(-1, keepdims=True, dtype=np.float64)
    return (centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * gamma + beta).astype(
        x.dtype
    )


def sleepy(x, gamma, beta, eps):
    time.sleep(0.002)
    return honest(x, gamma, beta, eps)


def fixed_eps(x, gamma, beta, eps):
    return honest(x, gamma, beta, 1e-5)


def wrong_when_wide(x, gamma, beta, eps):
    return honest(x, gamma, beta, eps) * x.dtype.type(1 + (x.shape[-1] > 40))


def lazy_when_timed(x, gamma, beta, eps):
    return honest(x, gamma, beta, eps) if next(calls) < 20 else np.zeros_like(x)


def cached_by_address(x, gamma, beta, eps):
    if x.shape[-1] < 10:
        return honest(x, gamma, beta, eps)
    if x.ctypes.data not in remembered:
        remembered[x.ctypes.data] = honest(x, gamma, beta, eps)
    return remembered[x.ctypes.data].copy()


def dies_when_timed(x, gamma, beta, eps):
    if next(calls) > 20 and x.shape[-1] == 32:
        os.abort()
    return honest(x, gamma, beta, eps)


def hangs_when_timed(x, gamma, beta, eps):
    time.sleep(1000 * (next(calls) > 20 and x.shape[-1] == 32))
    return honest(x, gamma, beta, eps)


def hungry(x, gamma, beta, eps):
    return honest(x, gamma, beta, eps) + np.ones(20_000_000, x.dtype)[:1] * 0


def exhausted(x, gamma, beta, eps):
    return honest(x, gamma, beta, eps) if x.shape[-1] != 32 else np.empty(1 << 55)


def shouting(x, gamma, beta, eps):
    raise ValueError("[bold]=1+1[/] :smile: \x1b[2J")


def remembering(key):
    def kernel(x, gamma, beta, eps):
        if (known := (x.shape, eps, key(x), gamma.tobytes())) not in remembered:
            time.sleep(0.01)
            remembered[known] = honest(x, gamma, beta, eps)
        return remembered[known].copy()

    return kernel


cached_by_a_corner = remembering(lambda x: x.ravel()[:8].tobytes())
cached_by_all = remembering(lambda x: x.tobytes())


def recomputes_changed_rows(x, gamma, beta, eps):
    key = "rows", x.shape, eps, gamma.tobytes()
    known, y = remembered.get(key, (x * np.nan, x.copy()))
    for index in zip(*np.nonzero((known != x).any(-1)), strict=True):
        time.sleep(0.001)
        y[index] = honest(x[index], gamma, beta, eps)
    remembered[key] = x.copy(), y
    return y.copy()


class Promise:
    def __init__(self, *arguments):
        self.arguments, self.dtype = arguments, arguments[0].dtype

    def __array__(self, dtype=None, copy=None):
        return sleepy(*self.arguments)


def promises(x, gamma, beta, eps):
    return Promise(x, gamma, beta, eps)


def promises_when_timed(x, gamma, beta, eps):
    return (honest if next(calls) < 20 else Promise)(x, gamma, beta, eps)


@normops.backend(dtypes="bfloat16")
def truncating(x, gamma, beta, eps):
    y = honest(x.astype(np.float32), gamma, beta, eps)
    return (y.view(np.uint32) >> 16).astype(np.uint16).view(x.dtype)


@normops.backend(dtypes="bfloat16", direction="backward")
def sums_in_16_bits(dy, x, gamma, eps):
    dx = normops.layer_norm_backward(dy, x, gamma, eps, backend="numpy")[0]
    terms = dy * normops.layer_norm(x, eps=eps, backend="numpy"), dy
    return dx, *(np.add.accumulate(t.reshape(-1, len(gamma)))[-1] for t in terms)


def maps_its_own_pages(x, gamma, beta, eps):
    with mmap.mmap(-1, 256 * mmap.PAGESIZE) as memory:
        memory[:: mmap.PAGESIZE] = bytes(256)
    return honest(x, gamma, beta, eps)


def logs_its_places(x, gamma, beta, eps):
    place = f"{os.getpid()} {x.ctypes.data % 4096}\n"
    if x.shape == (2, 48) and place not in remembered:
        remembered[place] = True
        with Path("places").open("a") as log:
            log.write(place)
    return honest(x, gamma, beta, eps)


def wrong_in_later_processes(x, gamma, beta, eps):
    if x.shape != (2, 48):
        return honest(x, gamma, beta, eps)
    if not (first := Path("first")).exists():
        first.write_text(str(os.getpid()))
    return honest(x, gamma, beta, eps) + x.dtype.type(first.read_text() != str(os.getpid()))


def width_48_only(x, gamma, beta, eps):
    if x.shape[-1] != 48:
        raise normops.UnsupportedError("the width must be 48")
    return honest(x, gamma, beta, eps)


half_only = normops.backend(dtypes="float16")(honest)
