"""One kernel three times over, for calibrating the harness: twice as it is, once 5% slower."""

from time import perf_counter

import torch

import normops

PLANTED = 0.05


def slowed(share):
    """PyTorch's LayerNorm, and then a wait of that share of its time."""
    owed = 0.0

    def kernel(x, gamma, beta, eps):
        nonlocal owed
        start = perf_counter()
        y = torch.nn.functional.layer_norm(x, x.shape[-1:], gamma, beta, eps)
        now = perf_counter()
        owed += share * (now - start)
        if owed > 2e-6:  # The clock cannot measure out a shorter wait.
            while perf_counter() < now + owed:
                pass
            owed = 0.0
        return y

    return normops.backend(arrays="torch")(kernel)


first, second, slower = slowed(0.0), slowed(0.0), slowed(PLANTED)
