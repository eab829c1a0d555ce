"""The kernel of first_try.py, fixed: it subtracts the mean before it squares."""

import numpy as np


def layer_norm(x, gamma, beta, eps):
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    deviation = wide - wide.mean(-1, keepdims=True)
    variance = (deviation * deviation).mean(-1, keepdims=True)
    return (gamma * deviation / np.sqrt(variance + eps) + beta).astype(x.dtype)
