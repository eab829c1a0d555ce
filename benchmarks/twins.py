"""One kernel three times over, for calibrating the harness: twice as it is, once 10% slower."""

from time import perf_counter

import torch

import normops


def slowed(share):
    def kernel(x, gamma, beta, eps):
        start = perf_counter()
        y = torch.nn.functional.layer_norm(x, x.shape[-1:], gamma, beta, eps)
        now = perf_counter()
        until = now + share * (now - start)
        while perf_counter() < until:
            pass
        return y

    return normops.backend(arrays="torch")(kernel)


first, second, slower = slowed(0.0), slowed(0.0), slowed(0.1)
