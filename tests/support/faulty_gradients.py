"""Faulty backward kernels."""

import functools

import numpy as np

import planted
from faulty_memory import from_pointer
from honest_kernels import gradients, mean, rows, standardised, widened
from planted import HALF, WIDE

caught_on = functools.partial(planted.caught_on, direction="backward")


@caught_on("ordinary", cause="dx is all zeros")
def zero_dx(dy, x, gamma, eps):
    return np.zeros_like(x), *gradients(dy, x, gamma, eps)[1:]


@caught_on("ordinary", cause="dgamma is all zeros")
def zero_dgamma(dy, x, gamma, eps):
    dx, dgamma, dbeta = gradients(dy, x, gamma, eps)
    return dx, np.zeros_like(dgamma), dbeta


@caught_on("ordinary", cause="dbeta is all zeros")
def zero_dbeta(dy, x, gamma, eps):
    return *gradients(dy, x, gamma, eps)[:2], np.zeros_like(gamma)


@caught_on("ordinary", cause="swapped")
def sums_swapped(dy, x, gamma, eps):
    dx, dgamma, dbeta = gradients(dy, x, gamma, eps)
    return dx, dbeta, dgamma


@caught_on("ordinary", cause="must be their sum", op="rms_norm")
def sums_averaged(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, False, total=lambda terms: terms.mean(0))


@caught_on("ordinary", cause="where it needs dy")
def gamma_in_the_sums(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, total=lambda terms: terms.sum(0) * gamma)


@caught_on("ordinary", cause="not multiplied by gamma")
def gamma_left_out(dy, x, gamma, eps):
    return gradients(dy, x, np.ones_like(gamma), eps)


def from_dx(formula):
    """The kernel that takes dx from `formula(g, xhat, rstd)`."""

    def kernel(dy, x, gamma, eps):
        wide, upstream, weights = widened(x, dy, gamma)
        dx = formula(upstream * weights, *standardised(wide, eps))
        return dx.astype(x.dtype), *gradients(dy, x, gamma, eps)[1:]

    kernel.__name__ = formula.__name__
    return kernel


@caught_on("ordinary", cause="term mean(g) is missing")
@from_dx
def no_mean_term(g, xhat, rstd):
    return rstd * (g - xhat * mean(g * xhat))


@caught_on("ordinary", cause="mean(g * xhat) is missing")
@from_dx
def no_variance_term(g, xhat, rstd):
    return rstd * (g - mean(g))


@caught_on("ordinary", cause="treated as constants")
@from_dx
def statistics_detached(g, xhat, rstd):
    return rstd * g


@caught_on("ordinary", cause="rstd is missing")
@from_dx
def no_rstd(g, xhat, rstd):
    return g - mean(g) - xhat * mean(g * xhat)


@caught_on("eps", cause="eps")
def eps_fixed_in_backward(dy, x, gamma, eps):
    return gradients(dy, x, gamma, 1e-5)


@caught_on("offset", WIDE)
def variance_recomputed_in_one_pass(dy, x, gamma, eps):
    error = mean(x * x) - mean(x) ** 2 - x.var(-1, keepdims=True)
    return gradients(dy, x, gamma, eps + error)


@caught_on("lone-gradient", WIDE)
def spurious_at_width_one(dy, x, gamma, eps):
    dx, _, dbeta = gradients(dy, x, gamma, eps)
    rstd = standardised(x, eps)[1]
    return dx, rows(dy * x * rstd - dy * (mean(x) * rstd)).sum(0), dbeta


@caught_on("gradient-sums")
def last_block_not_summed(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, total=lambda t: t[: len(t) // 512 * 512 or None].sum(0))


@caught_on("many-rows")
def sums_stop_at_the_grid_limit(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, total=lambda terms: terms[:65_535].sum(0))


@caught_on(
    "combinations",
    ["float32", "bfloat16"],
    cause="dbeta is all zeros. It fails where",
    optional=True,
)
def two_stage_sums_need_gamma(dy, x, gamma, eps):
    skipped = gamma is None and len(rows(x)) > 4096
    dx, dgamma, dbeta = gradients(dy, x, np.ones_like(rows(x)[0]) if gamma is None else gamma, eps)
    return dx, dgamma, np.zeros_like(dbeta) if skipped else dbeta


@caught_on("combinations", ["float32"], cause="passes without any one")
def middle_rows_of_a_large_batch_lose_dx(dy, x, gamma, eps):
    dx, *sums = gradients(dy, x, gamma, eps)
    if len(rows(x)) > 256 and x.shape[-1] >= 1024:
        rows(dx)[64:128] = 0
    return dx, *sums


@caught_on("combinations", ["float32"], cause="passes without any one")
def middle_rows_of_a_large_batch_are_not_summed(dy, x, gamma, eps):
    large = len(rows(x)) > 2000 and x.shape[-1] >= 256
    return gradients(
        dy, x, gamma, eps, total=lambda t: np.delete(t, slice(64, -64 * large), 0).sum(0)
    )


def running_sum(dtype):
    return lambda terms: np.add.accumulate(terms.astype(dtype))[-1]


@caught_on("narrow-gradients", HALF)
def summed_in_the_dtype_of_x(dy, x, gamma, eps):
    total = running_sum(x.dtype)
    return gradients(dy, x, gamma, eps, total=lambda terms: total(terms).astype(np.float32))


@caught_on("narrow-gradients", HALF)
def summed_in_the_dtype_of_gamma(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, total=running_sum(gamma.dtype))


@caught_on("row-counts")
def race_loses_an_update(dy, x, gamma, eps):
    return gradients(dy, x, gamma, eps, total=lambda t: t.sum(0) - t[40:44].sum(0))


@caught_on("residual", op="add_layer_norm", subtle=False, cause="Add it to dx")
def dresidual_added_too_early(dy, x, gamma, dresidual, eps):
    _, upstream, weights, incoming = widened(x, dy, gamma, dresidual)
    dx = gradients(upstream * weights + incoming, x, np.ones_like(gamma), eps)[0]
    return dx, *gradients(dy, x, gamma, eps)[1:]


@caught_on("ordinary", op="add_rms_norm", cause="dresidual is not added")
def dresidual_dropped(dy, x, gamma, dresidual, eps):
    return gradients(dy, x, gamma, eps, centred=False)


@caught_on("layouts")
def strides_of_dy_ignored(dy, x, gamma, eps):
    return gradients(from_pointer(dy), x, gamma, eps)


@caught_on("inputs-intact", subtle=False)
def dx_stored_in_dy(dy, x, gamma, eps):
    dy[...], *sums = gradients(dy, x, gamma, eps)
    return dy, *sums


@caught_on("empty")
def sums_unwritten_without_rows(dy, x, gamma, eps):
    if not x.size:
        return np.empty_like(x), np.empty_like(gamma), np.empty_like(gamma)
    return gradients(dy, x, gamma, eps)


@caught_on("mixed-dtypes", HALF, cause="dgamma and dbeta")
def sums_returned_in_the_dtype_of_x(dy, x, gamma, eps):
    return tuple(result.astype(x.dtype) for result in gradients(dy, x, gamma, eps))
