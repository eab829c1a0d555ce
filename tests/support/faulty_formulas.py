"""Forward kernels whose formula or arithmetic is wrong."""

import numpy as np

from honest_kernels import affine, from_moments, mean, moments, rms, standardised, two_pass, widened
from planted import HALF, WIDE, caught_on


@caught_on("ordinary", cause="all zeros")
def zeros(x, gamma, beta, eps):
    return np.zeros_like(x)


@caught_on("ordinary")
def all_nan(x, gamma, beta, eps):
    return np.full_like(x, np.nan)


@caught_on("ordinary")
def one_nan(x, gamma, beta, eps):
    y = two_pass(x, gamma, beta, eps)
    y.flat[-1:] = np.nan
    return y


@caught_on("ordinary", cause="x itself")
def identity(x, gamma, beta, eps):
    return x.copy()


@caught_on("ordinary", cause="d - 1")
@from_moments
def unbiased(x):
    return x - mean(x), x.var(-1, ddof=1, keepdims=True)


@caught_on("ordinary", cause="square root is missing")
def no_root(x, gamma, beta, eps):
    deviation, variance = moments(*widened(x))
    return affine(x, deviation / (variance + eps), gamma, beta)


@caught_on("ordinary", cause="gamma is not applied")
def no_gamma(x, gamma, beta, eps):
    return two_pass(x, 1, beta, eps)


@caught_on("ordinary", cause="beta is not added")
def no_beta(x, gamma, beta, eps):
    return two_pass(x, gamma, 0, eps)


@caught_on("ordinary", cause="Neither gamma nor beta")
def no_affine(x, gamma, beta, eps):
    return two_pass(x, 1, 0, eps)


@caught_on("ordinary", cause="swapped")
def swapped(x, gamma, beta, eps):
    return two_pass(x, beta, gamma, eps)


@caught_on("ordinary", cause="added before gamma")
def beta_first(x, gamma, beta, eps):
    return two_pass(x, gamma, gamma * beta, eps)


@caught_on("ordinary", cause="offset from 1", op="rms_norm")
def gemma_gamma(x, gamma, eps):
    return rms(x, 1 + gamma, eps)


@caught_on("ordinary", cause="mean is not subtracted")
@from_moments
def uncentred(x):
    return moments(x, centred=False)


@caught_on("ordinary", cause="RMSNorm keeps it", op="rms_norm")
def centred_rms(x, gamma, eps):
    return two_pass(x, gamma, 0, eps)


@caught_on("ordinary", cause="whole array")
@from_moments
def whole_array(x):
    return x - x.mean(), x.var()


@caught_on("ordinary", ["float64"], cause="precision of float32")
def float32_inside(x, gamma, beta, eps):
    return two_pass(x.astype(np.float32), gamma, beta, eps).astype(x.dtype)


@caught_on("offset", WIDE)
@from_moments
def mean_of_squares(x):
    return x - mean(x), np.abs(mean(x * x) - mean(x) ** 2)


@caught_on("constant", ["float32"], cause="no variance")
@from_moments
def negative_variance(x):
    return x - mean(x), (x * x).cumsum(-1)[..., -1:] / x.shape[-1] - mean(x) ** 2


@caught_on("nearly-constant", WIDE)
@from_moments
def small_variance_is_none(x):
    deviation, variance = moments(x)
    return np.where(variance < 1e-5, 0, deviation), variance


@caught_on("outliers", ["float32"])
@from_moments
def shifted_by_the_first_value(x):
    shifted = x - x[..., :1]
    return shifted - mean(shifted), mean(shifted * shifted) - mean(shifted) ** 2


@caught_on("huge", [*WIDE, "bfloat16"])
def squares_overflow(x, gamma, beta, eps):
    return two_pass(x, gamma, beta, eps)


@caught_on("huge", [*WIDE, "bfloat16"])
def sum_overflows(x, gamma, beta, eps):
    (wide,) = widened(x)
    deviation = wide - mean(wide)
    size = np.maximum(np.abs(deviation).max(-1, keepdims=True), 1)
    xhat = deviation / size / np.sqrt(mean((deviation / size) ** 2) + eps / size / size)
    return affine(x, xhat, gamma, beta)


@caught_on("tiny")
def flushes_subnormals(x, gamma, beta, eps):
    y = two_pass(x, gamma, beta, eps)
    return np.where(y.view(f"u{y.itemsize}") << 1 >> 1 < _smallest_normal_bits(y), 0 * y, y)


def _smallest_normal_bits(y):
    return 1 << {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}[y.dtype.name]


@caught_on("very-wide", ["float32"])
@from_moments
def drifting_sums(x):
    deviation = x - x.cumsum(-1)[..., -1:] / x.shape[-1]
    return deviation, (deviation * deviation).cumsum(-1)[..., -1:] / x.shape[-1]


@caught_on("accumulator", ["float16"], op="rms_norm")
def squares_in_16_bits(x, gamma, eps):
    wide, squares = widened(x, x * x)
    return affine(x, wide / np.sqrt(mean(squares) + eps), gamma)


@caught_on("accumulator", HALF, subtle=False)
def sum_in_16_bits(x, gamma, beta, eps):
    wide, total = widened(x, np.add.accumulate(x, -1)[..., -1:])
    return affine(x, standardised(wide - total / x.shape[-1], eps, False)[0], gamma, beta)


@caught_on("eps", ["float16"])
def eps_in_16_bits(x, gamma, beta, eps):
    return two_pass(x, gamma, beta, float(x.dtype.type(eps)))


@caught_on("eps", HALF, cause="eps is ignored")
def eps_ignored(x, gamma, beta, eps):
    return two_pass(x, gamma, beta, 0)


@caught_on("eps", cause="fixed at 1e-05")
def eps_fixed(x, gamma, beta, eps):
    return two_pass(x, gamma, beta, 1e-5)


@caught_on("eps", HALF, cause="outside the square root")
def eps_outside_the_root(x, gamma, beta, eps):
    deviation, variance = moments(*widened(x))
    return affine(x, deviation / (np.sqrt(variance) + eps), gamma, beta)


@caught_on("eps", HALF, cause="floor")
def eps_as_a_floor(x, gamma, beta, eps):
    deviation, variance = moments(*widened(x))
    return affine(x, deviation / np.sqrt(np.maximum(variance, eps)), gamma, beta)


@caught_on("non-finite")
def drops_nan(x, gamma, beta, eps):
    return two_pass(np.where(x == x, x, np.zeros_like(x)), gamma, beta, eps)


@caught_on("non-finite")
def spreads_nan(x, gamma, beta, eps):
    return two_pass(x, gamma, beta + 0 * x.astype(np.float64).sum(), eps)


@caught_on("parameters", optional=True, cause="beta is not added")
def beta_needs_gamma(x, gamma, beta, eps):
    return two_pass(x, *((1, 0) if gamma is None else (gamma, 0 if beta is None else beta)), eps)


@caught_on("parameters", optional=True, cause="gamma is not applied")
def gamma_needs_beta(x, gamma, beta, eps):
    return two_pass(x, *((1, 0) if beta is None else (1 if gamma is None else gamma, beta)), eps)


@caught_on("mixed-dtypes", ["float32", *HALF])
def parameters_misread(x, gamma, beta, eps):
    gamma, beta = (np.resize(p.view(x.dtype), len(p)) for p in (gamma, beta))
    return two_pass(x, gamma, beta, eps)


@caught_on("mixed-dtypes", HALF, cause="x's shape and dtype")
def result_promoted(x, gamma, beta, eps):
    return two_pass(x, gamma, beta, eps).astype(gamma.dtype)


@caught_on("residual", WIDE, op="add_layer_norm")
def large_sum_normalised_in_16_bits(x, residual, gamma, beta, eps):
    total = x + residual
    rough = np.where(np.abs(total) > 40, total.astype(np.float16), total)
    return two_pass(rough, gamma, beta, eps), total


@caught_on("ordinary", ["bfloat16"], op="add_rms_norm", cause="truncated")
def sum_truncated(x, residual, gamma, eps):
    total = (np.add(*widened(x, residual)).view(np.uint32) >> 16).astype(np.uint16).view(x.dtype)
    return rms(total, gamma, eps), total


@caught_on("ordinary", op="add_rms_norm", cause="not x + residual")
def sum_is_x(x, residual, gamma, eps):
    return rms(x + residual, gamma, eps), x.copy()


@caught_on("ordinary", op="add_rms_norm", cause="x's shape and dtype")
def sum_not_returned(x, residual, gamma, eps):
    return rms(x + residual, gamma, eps)


@caught_on("large-offset", ["float64"], subtle=True)
@from_moments
def mean_of_large_values_in_float32(x):
    centre = np.where(np.abs(mean(x)) > 5e4, mean(x).astype(np.float32), mean(x))
    return moments(x - centre, centred=False)
