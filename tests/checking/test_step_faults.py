"""Honest gated, modulated and quantized kernels pass, and each usual fault is found and named."""

import re

import ml_dtypes
import numpy as np
import pytest

import normops
from normbench.testing import assert_correct

FLOAT8 = ml_dtypes.float8_e4m3fn
KINDS = ["ordinary", "constant", "non-finite", "gates", "modulation", "codes"]


def norm(x, gamma, eps, centred=False):
    x = x.astype(np.float32)
    x = x - x.mean(-1, keepdims=True) if centred else x
    return gamma * x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps))


def gated(fault="", **declared):
    @normops.backend(op="gated_rms_norm", dtypes="float32", **declared)
    @np.errstate(all="ignore")
    def kernel(x, gate, gamma, eps):
        silu = gate / (1 + np.exp(-gate))
        if fault == "overflow":
            silu = gate * np.exp(gate) / (1 + np.exp(gate))
        if fault == "sigmoid":
            silu = 1 / (1 + np.exp(-gate))
        return norm(x * silu, gamma, eps) if fault == "first" else norm(x, gamma, eps) * silu

    return kernel


def modulated(fault=""):
    @normops.backend(op="modulated_layer_norm:affine=False", dtypes="float32")
    @np.errstate(all="ignore")
    def kernel(x, scale, shift, eps):
        if fault == "batch":
            scale, shift = scale[:1], shift[:1]
        if fault == "token":
            scale, shift = scale[:, :1], shift[:, :1]
        return norm(x, 1, eps, True) * (scale if fault == "no one" else 1 + scale) + shift

    return kernel


def encoded(ratio, to, fault):
    if to == "int8":
        ratio = np.trunc(ratio) if fault == "truncation" else np.rint(ratio)
        return (
            (ratio if fault == "wrap" else ratio.clip(-127, 127)).astype(np.int64).astype(np.int8)
        )
    if fault == "truncation":
        ratio = (ratio.view(np.uint32) & np.uint32(0xFFF00000)).view(np.float32)
    return (ratio if fault == "wrap" else ratio.clip(-448, 448)).astype(FLOAT8)


def quantized(to, fault=""):
    @normops.backend(op="quantized_rms_norm", dtypes=["float32", "bfloat16"], to=to)
    @np.errstate(all="ignore")
    def kernel(x, gamma, eps):
        y = norm(x, gamma.astype(np.float32), eps)
        scale = np.abs(y).max(-1, keepdims=True) / (127 if to == "int8" else 448)
        if fault == "row":
            scale = np.roll(scale, 1)
        if fault == "nan":
            scale = np.nan_to_num(scale)
        ratio = y / (scale if fault == "zeros" else np.where(scale == 0, 1, scale))
        return encoded(ratio, to, fault), scale

    return kernel


def static(to, fault=""):
    @normops.backend(op="quantized_rms_norm", dtypes="float32", to=to, static=True)
    @np.errstate(all="ignore")
    def kernel(x, gamma, scale, eps):
        return encoded(norm(x, gamma, eps) / scale, to, fault)

    return kernel


@pytest.mark.parametrize(
    "kernel",
    [
        gated(),
        gated("first", gate_first=True),
        modulated(),
        *(make(to) for make in (quantized, static) for to in ("int8", "float8_e4m3fn")),
    ],
    ids=lambda kernel: kernel.ops[0],
)
def test_an_honest_kernel_passes(kernel):
    assert {finding.status for finding in assert_correct(kernel, kinds=KINDS).findings} == {"ok"}


@pytest.mark.parametrize(
    ("kernel", "kind", "cause"),
    [
        (gated("first"), "ordinary", "before the norm.*declare `gate_first=True`"),
        (gated(gate_first=True), "ordinary", "applied after the norm"),
        (gated("sigmoid"), "ordinary", r"uses sigmoid\(gate\)"),
        (gated("overflow"), "gates", "sigmoid overflows"),
        (modulated("no one"), "ordinary", r"where it needs 1 \+ scale"),
        (modulated("batch"), "modulation", "another batch's"),
        (modulated("token"), "modulation", "another batch or token"),
        (quantized("int8", "truncation"), "ordinary", "truncated toward zero"),
        (quantized("float8_e4m3fn", "truncation"), "ordinary", "truncated toward zero"),
        (quantized("int8", "row"), "ordinary", "scale of another row"),
        (quantized("float8_e4m3fn", "zeros"), "codes", "row of zeros"),
        (quantized("int8", "nan"), "non-finite", "NaN or infinity is dropped"),
        (static("int8", "wrap"), "codes", "must saturate"),
        (static("float8_e4m3fn", "wrap"), "codes", "must saturate"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else value.ops[0],
)
def test_a_fault_is_found_and_named(kernel, kind, cause):
    with pytest.raises(AssertionError) as error:
        assert_correct(kernel, kinds=[kind], dtypes="float32")
    assert re.search(cause, " ".join(str(error.value).split())), error.value


def test_a_product_that_leaves_the_range_is_an_extreme_fault():
    (finding,) = assert_correct(gated(), kinds=["extreme-steps"]).findings
    assert (finding.status, finding.cause) == (
        "wrong",
        "A product inside the step leaves the range.",
    )


@pytest.mark.parametrize("to", ["int8", "float8_e4m3fn"])
def test_truncation_shows_in_16_bits_too(to):
    with pytest.raises(AssertionError, match="truncated"):
        assert_correct(quantized(to, "truncation"), kinds=["ordinary"], dtypes="bfloat16")
