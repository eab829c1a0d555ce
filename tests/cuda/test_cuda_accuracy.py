"""The emulated kernels are tight: on the corpus, in every variant, and on generated input."""

import ml_dtypes
import numpy as np
import pytest
from cuda_emulator import Emulated
from cuda_support import FORMS, PLAIN, STEPS, assert_tight, label, maker, variants, verdict
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from normbench.cases import corpus, values
from normbench.cases.inputs import Inputs, Placed
from normbench.oracle import formulas as oracle
from normops.arrays import DTYPES
from normops.operations import DIRECTIONS, OPS, PARAMETERS, find

SLOW = ("combinations", "many-rows", "row-counts")
"""These turn on the walks, which the plain operations have tried."""


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", PLAIN, ids=label)
def test_corpus(emulated, op, dtype):
    for kind in (kind for kind in corpus.select(()) if not kind.form):
        for case in corpus.cases(kind, op, dtype, 1e-5, 0, "cpu"):
            for step in case.steps:
                assert_tight(emulated, step, f"{kind.name}, {case}")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("op", "dtype"), FORMS)
def test_corpus_in_a_form(emulated, op, dtype, direction):
    op = find(op, direction)
    for kind in (kind for kind in corpus.select(()) if set(kind.form) <= set(op.form)):
        for case in corpus.cases(kind, op, dtype, 1e-5, 0, "cpu"):
            assert_tight(emulated, case.steps[0], f"{kind.name}, {case}")


@pytest.mark.parametrize(("op", "dtype"), STEPS)
def test_corpus_with_a_step(emulated, op, dtype):
    for kind in (kind for kind in corpus.select(()) if not kind.form and kind.name not in SLOW):
        for case in corpus.cases(kind, find(op), dtype, 1e-5, 0, "cpu"):
            assert_tight(emulated, case.steps[0], f"{kind.name}, {case}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize(
    "op", ["gated_rms_norm", "gated_rms_norm:gate_first=True", "modulated_layer_norm"]
)
def test_the_composed_backward(emulated, op, dtype):
    for kind in corpus.select(("ordinary", "gates", "modulation", "extreme-steps")):
        for case in corpus.cases(kind, find(op, "backward"), dtype, 1e-5, 0, "cpu"):
            assert_tight(emulated, case.steps[0], f"{kind.name}, {case}")


@pytest.mark.parametrize("variant", variants(), ids=str)
def test_every_variant_on_ordinary_and_hard_rows(emulated, variant):
    op, width = variants()[variant]
    make = maker(op, variant.dtype)
    x = make.normal(4, width) * [[1], [1], [0], [make.largest / 8]] + [[0], [100], [3], [0]]
    parameters = {
        name: Placed.of(values.cast(make.normal(width), variant.parameter_dtype))
        for name in PARAMETERS
    }
    assert_tight(emulated, make.step(x[None], **parameters))
    assert variant in emulated.launched


@pytest.mark.parametrize("skew", [0, 1], ids=["resident", "streamed"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_column_sums_do_not_drift(emulated, dtype, skew):
    """Equal terms round the same way each time, which is the worst case for a plain sum."""
    make, shape = maker(OPS["layer_norm", "backward"], dtype), (6000, 136)
    x = Placed.of(make.cast(np.broadcast_to(make.normal(136), shape)), skew=skew)
    dy = np.broadcast_to(make.normal(136), shape)
    gamma = Placed.of(np.ones(136, np.float64 if dtype == "float64" else np.float32))
    assert_tight(emulated, make.call({}, x=x, dy=dy, gamma=gamma))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_column_sums_beyond_the_range_of_their_terms(emulated, dtype):
    make = maker(OPS["layer_norm", "backward"], dtype)
    x, dy = np.broadcast_to(make.normal(64), (400, 64)), make.normal(400, 64)
    dy[:, 3] = make.smallest * make.ulp  # Each product underflows, and their sum does not.
    assert_tight(emulated, make.step(x, dy=dy))
    dy[:, 5] = make.largest / 2 * np.repeat([1, -1], 200)  # The sum overflows on its way to zero.
    assert_tight(emulated, make.step(x, dy=dy, gamma=np.full(64, 2.0**-8)))


PATTERNS = {
    "normal": lambda x: x,
    "constant": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "two values": np.sign,
    "sorted": np.sort,
    "spike": lambda x: np.where(x == x.max(-1, keepdims=True), x, x[..., :1] / 4096),
    "sparse": lambda x: np.where(x > 1, x, 0),
    "many sizes": lambda x: x * 2.0 ** np.round(-12 * np.abs(x[..., ::-1])),
}


@st.composite
def operands(draw, shape, dtype):
    """Finite values anywhere in the range of the dtype, laid out in any way."""
    limits = ml_dtypes.finfo(DTYPES[dtype])
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    array = PATTERNS[draw(st.sampled_from(list(PATTERNS)))](rng.standard_normal(shape))
    if draw(st.booleans()):
        array = 1 + array * 2.0 ** -draw(st.integers(0, limits.nmant + 2))
    exponent = draw(st.just(0) | st.integers(limits.minexp - limits.nmant, limits.maxexp))
    with np.errstate(all="ignore"):
        array = values.cast(
            np.ldexp(array, exponent).clip(float(limits.min), float(limits.max)), dtype
        )
    if draw(st.integers(0, 7)):
        return Placed.of(array)
    steps = values.LAYOUTS[draw(st.sampled_from(list(values.LAYOUTS)))](shape)
    return Placed.of(array, steps, draw(st.integers(0, 3)))


@st.composite
def calls(draw):
    op, dtype = draw(st.sampled_from(PLAIN)), draw(st.sampled_from(list(DTYPES)))
    width = draw(st.integers(1, 70) | st.integers(1, 300).map(lambda vectors: 8 * vectors))
    shape = (draw(st.integers(1, 3)), draw(st.integers(1, 7)), width)
    found = {}
    for name in op.inputs:
        if name not in PARAMETERS:
            found[name] = draw(operands(shape, dtype))
        elif draw(st.integers(0, 4)):
            kind = draw(st.just(dtype) | st.sampled_from(list(DTYPES)))
            found[name] = draw(operands((width,), kind))
    eps = draw(st.sampled_from([1e-5, 1e-12, 0.0]) | st.integers(-1074, 1023).map(lambda e: 2.0**e))
    return Inputs.of(op, found, eps)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(inputs=calls(), seed=st.integers(0, 9))
def test_generated_calls(library, inputs, seed):
    found = verdict(Emulated(library, seed), inputs)
    assume(found.grade == "tight" or is_decidable(inputs, found.worst))
    assert found.grade == "tight", f"{found.units:.3g} units, {found.worst}"


@np.errstate(all="ignore")
def is_decidable(inputs, element):
    """Not where terms far beyond the range cancel, so that a unit spans zero and infinity."""
    if element.output != "dx":
        return True
    blocks = oracle.expect(inputs.op, inputs.arrays, inputs.eps)
    units = np.concatenate([block.unit for block in blocks if block.output == "dx"])
    largest = float(ml_dtypes.finfo(DTYPES[inputs.x.dtype]).max)
    return units.reshape(inputs.x.shape)[element.index] < largest / 4
