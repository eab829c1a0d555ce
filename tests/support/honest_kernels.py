"""Right kernels of different designs. None has more than the usual care for range."""

import numpy as np

import normops


def widened(*arrays):
    """In float32, or in float64 if the first one is."""
    dtype = np.float64 if arrays[0].dtype == np.float64 else np.float32
    return [np.array(array, dtype, order="C") for array in arrays]


def mean(values):
    return values.mean(-1, keepdims=True)


def moments(x, centred=True):
    deviation = x - mean(x) if centred else x
    return deviation, mean(deviation * deviation)


def standardised(x, eps, centred=True):
    deviation, variance = moments(x, centred)
    rstd = 1 / np.sqrt(variance + eps)
    return deviation * rstd, rstd


def affine(x, xhat, gamma, beta=0):
    _, gamma, beta = widened(xhat, gamma, beta)
    return (xhat * gamma + beta).astype(x.dtype)


def from_moments(find):
    """The kernel that takes each row's deviations and variance from `find`."""

    def kernel(x, gamma, beta, eps):
        deviation, variance = find(*widened(x))
        return affine(x, deviation / np.sqrt(variance + eps), gamma, beta)

    kernel.__name__ = find.__name__
    return kernel


def two_pass(x, gamma, beta, eps):
    return affine(x, standardised(*widened(x), eps)[0], gamma, beta)


def float64_inside(x, gamma, beta, eps):
    return affine(x, standardised(x.astype(np.float64), eps)[0], gamma, beta)


@from_moments
def welford(x):
    """Welford's update in 64 lanes, which Chan's formula then merges."""
    width = x.shape[-1]
    counts = np.zeros(min(64, width), x.dtype)
    means, squares = np.zeros((2, *x.shape[:-1], len(counts)), x.dtype)
    for start in range(0, width, 64):
        values = x[..., start : start + 64]
        lanes = ..., slice(values.shape[-1])
        counts[lanes] += 1
        step = values - means[lanes]
        means[lanes] += step / counts[lanes]
        squares[lanes] += step * (values - means[lanes])
    centre = (means * (counts / width)).sum(-1, keepdims=True)
    return x - centre, (squares + counts * (means - centre) ** 2).sum(-1, keepdims=True) / width


@from_moments
def shifted_one_pass(x):
    """One pass over x - K, where K is the mean of values from all over the row."""
    shifted = x - mean(x[..., :: max(1, x.shape[-1] // 32)])
    rest = mean(shifted)
    return shifted - rest, mean(shifted * shifted) - rest * rest


@from_moments
def blocked(x):
    def average(values):
        blocks = np.add.reduceat(values, range(0, x.shape[-1], 128), axis=-1)
        return blocks.sum(-1, keepdims=True) / x.shape[-1]

    deviation = x - average(x)
    return deviation, average(deviation * deviation)


@from_moments
def sequential(x):
    deviation = x - x.cumsum(-1)[..., -1:] / x.shape[-1]
    return deviation, (deviation * deviation).cumsum(-1)[..., -1:] / x.shape[-1]


def folded_affine(x, gamma, beta, eps):
    """y = x * a + b, with the mean folded into b."""
    (wide,) = widened(x)
    rstd = standardised(wide, eps)[1]
    return affine(x, wide * rstd - mean(wide) * rstd, gamma, beta)


@normops.backend(op="rms_norm")
def rms(x, gamma, eps):
    return affine(x, standardised(*widened(x), eps, centred=False)[0], gamma)


@normops.backend(op="rms_norm")
def rms_rounded_early(x, gamma, eps):
    """Llama's order: xhat is rounded to x's dtype before gamma is applied."""
    xhat = standardised(*widened(x), eps, centred=False)[0].astype(x.dtype)
    return affine(x, *widened(xhat), gamma)


@normops.backend(op="add_layer_norm")
def fused(x, residual, gamma, beta, eps):
    total = x + residual
    return two_pass(total, gamma, beta, eps), total


@normops.backend(op="add_layer_norm")
def fused_unrounded(x, residual, gamma, beta, eps):
    """It normalises the sum as the accumulator holds it, and rounds only what it stores."""
    total = np.add(*widened(x, residual))
    return affine(x, standardised(total, eps)[0], gamma, beta), total.astype(x.dtype)


@normops.backend(op="rms_norm")
def rms_newton(x, gamma, eps):
    """A Newton step on the root turns the 0 of an infinite mean square into NaN."""
    (wide,) = widened(x)
    square = mean(wide * wide) + eps
    root = 1 / np.sqrt(square)
    return affine(x, wide * (root * (3 - square * root * root) / 2), gamma)


@normops.backend(op="add_rms_norm")
def fused_rms(x, residual, gamma, eps):
    total = x + residual
    return rms(total, gamma, eps), total


def rows(array):
    return array.reshape(-1, array.shape[-1])


def gradients(dy, x, gamma, eps, centred=True, dresidual=0, total=lambda terms: terms.sum(0)):
    wide, dy, weights, dresidual = widened(x, dy, gamma, dresidual)
    (xhat, rstd), g = standardised(wide, eps, centred), dy * weights
    dx = rstd * (g - centred * mean(g) - xhat * mean(g * xhat)) + dresidual
    sums = [total(rows(terms)).astype(gamma.dtype) for terms in (dy * xhat, dy)]
    return dx.astype(x.dtype), *sums[: 1 + centred]


@normops.backend(direction="backward")
def textbook_backward(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps)


@normops.backend(direction="backward")
def partial_sums_backward(dy, x, gamma, eps):
    """Each of eight workers sums its own rows."""
    return gradients(dy, x, gamma, eps, total=lambda t: sum(t[n::8].sum(0) for n in range(8)))


@normops.backend(direction="backward")
def chain_rule_backward(dy, x, gamma, eps):
    """Through the variance and the mean in turn, as automatic differentiation goes."""
    wide, dy, weights = widened(x, dy, gamma)
    (deviation, variance), g = moments(wide), dy * weights
    rstd = 1 / np.sqrt(variance + eps)
    d_deviation = g * rstd - deviation * (mean(g * deviation) * rstd**3)
    dx = (d_deviation - mean(d_deviation)).astype(x.dtype)
    return dx, *(rows(terms).sum(0).astype(gamma.dtype) for terms in (dy * deviation * rstd, dy))


@normops.backend(op="rms_norm", direction="backward")
def rms_backward(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, centred=False)


@normops.backend(op="add_layer_norm", direction="backward")
def fused_backward(dy, x, gamma, dresidual, eps):
    return gradients(dy, x, gamma, eps, dresidual=dresidual)


FORWARD = [two_pass, float64_inside, welford, shifted_one_pass, blocked, sequential, folded_affine]
OTHERS = [
    *(rms, rms_rounded_early, rms_newton, fused, fused_unrounded, fused_rms),
    *(textbook_backward, partial_sums_backward, chain_rule_backward, rms_backward, fused_backward),
]
