"""Kernels that raise, exit, die, hang or print."""

import ctypes
import os
import resource
import sys
import time

import normops
from honest_kernels import two_pass


def wrong_signature(x, gamma):
    return x * gamma


def raises(x, gamma, beta, eps):
    raise ValueError("no [bold]luck")


def exits(x, gamma, beta, eps):
    sys.exit(0)


def segfaults(x, gamma, beta, eps):
    if x.shape[-1] == 8:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return two_pass(x, gamma, beta, eps)


def hangs(x, gamma, beta, eps):
    time.sleep(1000)


def chatters(x, gamma, beta, eps):
    print("hello from", os.getpid())
    os.write(1, b"\x80\x00 not text\n")
    return two_pass(x, gamma, beta, eps)


def declines(x, gamma, beta, eps):
    raise normops.UnsupportedError("not today")
