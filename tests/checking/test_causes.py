"""A cause is stated only if it fits the operation and the evidence."""

import numpy as np
import pytest

import faulty_formulas
import faulty_memory
import normops
from check_support import examine
from honest_kernels import affine, mean, moments, rms, two_pass, widened
from normbench.cases import corpus
from normbench.checking.causes import BY_SYMPTOM, CAUSES


def causes(backend, kinds, dtype="float32"):
    return {f.kind: f.cause for f in examine(backend, kinds, [dtype]).findings if f.cause}


def test_every_kind_has_a_usual_cause():
    explained = {kind for cause in CAUSES for kind in cause.kinds.split()} | set(BY_SYMPTOM)
    assert explained == set(corpus.KINDS) - {"combinations"} | {"out-of-bounds"}


def test_squares_that_overflow_are_named_on_any_kind():
    found = causes(faulty_formulas.squares_in_16_bits, ["offset", "constant"], "float16")
    assert (
        list(found.values())
        == ["rstd is zero, and the sum of squares is too large for float16."] * 2
    )


@pytest.mark.parametrize("spoil", [lambda y: y * np.nan, lambda y: y * 1.1, lambda y: y + 0.1])
def test_rms_norm_is_never_told_of_a_mean_or_of_beta(spoil):
    @normops.backend(op="rms_norm")
    def hard_rows_only(x, gamma, eps):
        unusual = np.abs(x).max() > 9 or x.std() < 0.1 or np.abs(gamma).max() > 9
        return (spoil if unusual else np.asarray)(rms(x, gamma, eps))

    found = causes(hard_rows_only, corpus.numbers.KINDS)
    assert {"offset", "constant", "nearly-constant", "parameters", "large-offset"} <= set(found)
    assert not [cause for cause in found.values() if "mean" in cause or "beta" in cause]


def test_a_narrow_mean_is_not_called_cancellation():
    def kernel(x, gamma, beta, eps):
        (wide,) = widened(x)
        centre = np.where(np.abs(mean(wide)) > 5, mean(wide).astype(np.float16), mean(wide))
        return affine(x, (wide - centre) / np.sqrt(moments(wide)[1] + eps), gamma, beta)

    assert causes(kernel, ["offset"]) == {
        "offset": "The mean is summed or held in too narrow a type."
    }


def test_a_kind_is_not_blamed_for_what_its_shape_causes():
    found = causes(faulty_memory.padding_in_the_variance, ["non-finite", "many-rows"])
    assert "with width 5," in found["non-finite"]
    assert "with width 3," in found["many-rows"]
    found = causes(faulty_memory.last_block_of_rows_dropped, ["many-rows", "inputs-intact"])
    assert "65,535" not in found["many-rows"]
    assert "with 80 rows," in found["inputs-intact"]


def test_an_exception_is_not_explained_by_arithmetic():
    def kernel(x, gamma, beta, eps):
        assert np.abs(x).max() < 50
        return two_pass(x, gamma, beta, eps)

    assert causes(kernel, ["offset"]) == {
        "offset": "It passes on ordinary values of the same shape."
    }


@pytest.mark.parametrize(
    ("takes", "kind", "advice"),
    [
        (lambda x, gamma: x.shape[-1] % 8 == 0, "widths", "raise normops.UnsupportedError"),
        (lambda x, gamma: gamma.dtype == x.dtype, "mixed-dtypes", "declare `mixed=False`"),
        (lambda x, gamma: x.flags.c_contiguous, "layouts", "declare `strided=False`"),
    ],
)
def test_a_kernel_that_asserts_its_limits_is_told_how_to_declare_them(takes, kind, advice):
    def kernel(x, gamma, beta, eps):
        assert takes(x, gamma)
        return two_pass(x, gamma, beta, eps)

    assert causes(kernel, [kind])[kind].startswith("It fails with ")
    assert advice in causes(kernel, [kind])[kind]
