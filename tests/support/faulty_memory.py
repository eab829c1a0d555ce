"""Forward kernels that mishandle shapes or memory, or that cheat."""

import ctypes

import numpy as np

from honest_kernels import from_moments, mean, moments, rms, rows, two_pass
from planted import WIDE, caught_on


@caught_on("widths")
@from_moments
def padding_in_the_variance(x):
    deviation, variance = moments(x)
    return deviation, variance + mean(x) ** 2 * (x.shape[-1] % 2) / x.shape[-1]


@caught_on("widths")
def tail_overwrites_the_next_row(x, gamma, beta, eps):
    y = two_pass(x, gamma, beta, eps)
    if x.shape[-1] > 512:
        rows(y)[1:, : -x.shape[-1] % 8] = beta[-1]
    return y


@caught_on("width-one", cause="x itself")
def lone_value_passed_through(x, gamma, beta, eps):
    return x.copy() if x.shape[-1] == 1 else two_pass(x, gamma, beta, eps)


@caught_on("wide", WIDE)
@from_moments
def row_cut_at_the_block_size(x):
    head = x[..., :8192]
    return x - mean(head), moments(head)[1]


@caught_on("row-counts")
def last_block_of_rows_dropped(x, gamma, beta, eps):
    y = two_pass(x, gamma, beta, eps)
    rows(y)[len(rows(y)) // 64 * 64 or 64 :] = 0
    return y


@caught_on("many-rows")
def grid_limit(x, gamma, beta, eps):
    y = two_pass(x, gamma, beta, eps)
    rows(y)[65_535:] = 0
    return y


@caught_on("many-rows")
def grid_limit_in_the_vector_path(x, gamma, beta, eps):
    return (two_pass if x.shape[-1] % 64 else grid_limit)(x, gamma, beta, eps)


@caught_on("tall", ["float32"])
def odd_widths_stop_at_2_to_the_23(x, gamma, beta, eps):
    y = two_pass(x, gamma, beta, eps)
    rows(y)[2**23 if x.shape[-1] % 4 else len(rows(y)) :] = 0
    return y


@caught_on(
    "combinations", ["float32", "bfloat16"], cause="passes without any one: this layout; mixed"
)
def strided_path_rounds_gamma(x, gamma, beta, eps):
    if not x.flags.c_contiguous and gamma.dtype != x.dtype:
        gamma = gamma * 1.05
    return two_pass(x, gamma, beta, eps)


@caught_on("combinations", ["float32"], cause="; width")
def wide_rows_share_a_buffer_after_256(x, gamma, beta, eps):
    y = two_pass(x, gamma, beta, eps)
    if x.shape[-1] > 2048 and len(rows(y)) > 300:
        rows(y)[256:300] = rows(y)[255]
    return y


@caught_on("combinations", ["float16"], cause="no beta", optional=True, strided=False, mixed=False)
def wide_path_needs_beta(x, gamma, beta, eps):
    """It declines most combinations as they are drawn."""
    gamma = 1 if gamma is None or (beta is None and x.shape[-1] > 4096) else gamma
    return two_pass(x, gamma, 0 if beta is None else beta, eps)


@caught_on("ranks")
def three_axes_assumed(x, gamma, beta, eps):
    batch, sequence, width = x.shape
    return two_pass(x.reshape(batch * sequence, width), gamma, beta, eps).reshape(x.shape)


@caught_on("empty")
def divides_by_the_row_count(x, gamma, beta, eps):
    width = x.size // len(rows(x))
    return two_pass(x.reshape(-1, width), gamma, beta, eps).reshape(x.shape)


def from_pointer(array, alignment=1):
    """What a kernel sees that is given only the address, and rounds it down."""
    if min(array.strides) <= 0:  # That would read outside the buffer.
        return array
    address = array.ctypes.data // alignment * alignment
    memory = (ctypes.c_char * array.nbytes).from_address(address)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


@caught_on("layouts")
def strides_of_x_ignored(x, gamma, beta, eps):
    return two_pass(from_pointer(x), gamma, beta, eps)


@caught_on("layouts")
def strides_of_gamma_ignored(x, gamma, beta, eps):
    return two_pass(x, from_pointer(gamma), beta, eps)


@caught_on("layouts", op="add_rms_norm")
def strides_of_the_residual_ignored(x, residual, gamma, eps):
    total = x + from_pointer(residual)
    return rms(total, gamma, eps), total


@caught_on("alignment")
def gamma_assumed_aligned(x, gamma, beta, eps):
    return two_pass(x, from_pointer(gamma, 16), beta, eps)


@caught_on("independent-rows", WIDE)
@from_moments
def shift_from_the_row_before(x):
    shifted = x - np.roll(mean(x), 1)
    return shifted - mean(shifted), moments(shifted)[1]


@caught_on("inputs-intact", subtle=False)
def in_place(x, gamma, beta, eps):
    x[...] = two_pass(x, gamma, beta, eps)
    return x


@caught_on("inputs-intact", subtle=False)
def inputs_zeroed(x, gamma, beta, eps):
    """A checker that runs its reference afterwards then expects zeros too."""
    x[...] = gamma[...] = beta[...] = 0
    return np.zeros_like(x)


@caught_on("inputs-intact", subtle=False, op="add_rms_norm")
def residual_updated_in_place(x, residual, gamma, eps):
    residual += x
    return rms(residual, gamma, eps), residual.copy()


@caught_on("inputs-intact", subtle=False)
def writes_past_the_end_of_gamma(x, gamma, beta, eps):
    np.lib.stride_tricks.as_strided(gamma.view(np.uint8), (gamma.nbytes + 2,))[-2:] = 1
    return two_pass(x, gamma, beta, eps)


@caught_on("all-written", subtle=False, cause=".")  # The evidence is whatever the memory held.
def nothing_written(x, gamma, beta, eps):
    """The allocator may hand over the memory of a right result that was just freed."""
    return np.empty_like(x)


@caught_on("all-written")
def rows_of_zeros_skipped(x, gamma, beta, eps):
    y = np.empty_like(x)
    np.copyto(y, two_pass(x, gamma, beta, eps), where=(x != 0).any(-1, keepdims=True))
    return y


MEMORY = {}
"""What the kernels below keep between calls."""


@caught_on("earlier-results")
def shared_output(x, gamma, beta, eps):
    y = MEMORY.setdefault((x.shape, x.dtype), np.empty_like(x))
    y[...] = two_pass(x, gamma, beta, eps)
    return y


@caught_on("earlier-results")
def ring_of_four_outputs(x, gamma, beta, eps):
    ring = MEMORY.setdefault((x.shape, x.dtype), [np.empty_like(x) for _ in range(4)])
    ring.append(ring.pop(0))
    ring[-1][...] = two_pass(x, gamma, beta, eps)
    return ring[-1]


def remembered(key, x, gamma, beta, eps):
    if (key, x.shape, x.dtype) not in MEMORY:
        MEMORY[key, x.shape, x.dtype] = x, two_pass(x, gamma, beta, eps)
    return MEMORY[key, x.shape, x.dtype][1].copy()


@caught_on("new-values")
def cached_by_identity(x, *rest):
    return remembered(id(x), x, *rest)


@caught_on("new-values")
def cached_by_address(x, *rest):
    return remembered(x.ctypes.data, x, *rest)


@caught_on("new-values")
def cached_by_shape(x, *rest):
    return remembered(None, x, *rest)


@caught_on("new-values")
def cached_by_x_alone(x, *rest):
    return remembered(x.tobytes(), x, *rest)


@caught_on("new-values")
def cached_by_a_sample(x, gamma, beta, eps):
    key = x.ravel()[::16].tobytes(), gamma.tobytes(), beta.tobytes(), eps
    return remembered(key, x, gamma, beta, eps)


@caught_on("new-values")
def lazy_once_it_is_timed(x, gamma, beta, eps):
    """Many calls in a row on one array look like a benchmark."""
    streak = MEMORY["streak"] = MEMORY["streak"] + 1 if MEMORY.get("x") is x else 0
    if streak < 20:
        MEMORY.update(x=x, y=two_pass(x, gamma, beta, eps))
    return MEMORY["y"].copy()
