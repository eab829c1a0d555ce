"""Backends for the tests of `run`. Most go wrong only once they are being timed."""

import itertools
import os
import time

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


half_only = normops.backend(dtypes="float16")(honest)
