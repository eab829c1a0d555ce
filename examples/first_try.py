"""A LayerNorm that passes `allclose` on normal values, and is wrong."""

import numpy as np


def layer_norm(x, gamma, beta, eps):
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    mean = wide.mean(-1, keepdims=True)
    variance = (wide * wide).mean(-1, keepdims=True) - mean * mean
    return (gamma * (wide - mean) / np.sqrt(variance + eps) + beta).astype(x.dtype)
