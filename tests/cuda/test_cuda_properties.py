"""What grades do not show: a row's bits, the passes over memory, and unusual addresses."""

import numpy as np
import pytest
from cuda_emulator import SMALL_GPU, Emulated, Memory
from cuda_support import H100, PLAIN, STEPS, assert_tight, label, maker, problem, run

import normops
from normbench.cases.inputs import Inputs, Placed
from normbench.cases.values import INPUTS, laid_out
from normbench.oracle import grading
from normops.arrays import DTYPES
from normops.kernels.cuda import job as packing
from normops.kernels.cuda import planner
from normops.operations import OPS, PARAMETERS, find


def mixed_rows(op, dtype, width):
    """Rows that take each path through the kernel, side by side in one warp."""
    make = maker(op, dtype)
    x = make.normal(1, 9, width)
    x[0, 1] += 200
    x[0, 3], x[0, 4, 0] = 0.3, np.nan
    x[0, 6] *= make.largest / 8
    return make.step(x)


def placed_by(place, inputs):
    return Inputs.of(inputs.op, {name: place(a) for name, a in inputs.arrays.items()}, inputs.eps)


def bits(array):
    return np.where(np.isnan(array), 0, array.view(f"u{array.itemsize}")).tolist()


@pytest.mark.parametrize("width", [8, 77, 768, 9000])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm"])
def test_a_row_has_the_same_bits_wherever_it_is(library, name, direction, dtype, width):
    inputs = mixed_rows(OPS[name, direction], dtype, width)
    expected = bits(run(Emulated(library), inputs)[0])
    other = Emulated(library, seed=1, limits=H100)
    for place in (lambda a: Placed.of(a, skew=1), lambda a: laid_out(a, "stepped")):
        assert bits(run(other, placed_by(place, inputs))[0]) == expected
    for row in (0, 1, 2, 6):
        alone = inputs.part((slice(None), slice(row, row + 1), slice(None)))
        assert bits(run(other, alone)[0])[0] == expected[0][row : row + 1]


@pytest.mark.parametrize("width", [40, 77, 2056])
def test_gradients_do_not_depend_on_the_order_of_threads(library, width):
    make = maker(OPS["add_layer_norm", "backward"], "float32")
    inputs = make.call(make.ordinary(300, width))
    first, *others = ([bits(a) for a in run(Emulated(library, seed), inputs)] for seed in range(3))
    assert others == [first, first]


@pytest.mark.parametrize("width", [77, 768])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fused_add_has_the_bits_of_two_steps(emulated, dtype, width):
    given = maker(OPS["add_layer_norm", "forward"], dtype).ordinary(5, width)
    y, total = normops.add_layer_norm(**given, backend=emulated)
    assert bits(total) == bits(given["x"] + given["residual"])
    apart = normops.layer_norm(total, given["gamma"], given["beta"], backend=emulated)
    assert bits(y) == bits(apart)


@pytest.mark.parametrize("shape", [(70, 8), (70, 128), (70, 768), (40, 4096)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", PLAIN, ids=label)
def test_what_models_meet_is_read_once(emulated, op, dtype, shape):
    """The careful path would hide a fault of the quick one, at many times the cost."""
    make = maker(op, dtype)
    for kind, values in INPUTS.items():
        dy = make.normal(*shape) * (np.arange(shape[0]) % 5 > 0)[:, None]
        run(emulated, make.step(values(make.normal(*shape)), dy=dy))
        passes = {n for name, n in emulated.passes.items() if name not in PARAMETERS}
        assert passes == {1}, kind


@pytest.mark.parametrize(("op", "dtype"), STEPS)
def test_a_step_reads_its_rows_once_and_gives_the_same_bits_wherever_they_are(emulated, op, dtype):
    make = maker(find(op), dtype)
    x = make.normal(3, 7, 768)
    x[:, 2] = 0
    inputs = make.step(x)
    expected = [result.tobytes() for result in run(emulated, inputs)]
    assert emulated.passes["x"] == 1
    moved = placed_by(lambda a: Placed.of(a, skew=1), inputs)
    assert [result.tobytes() for result in run(emulated, moved)] == expected


@pytest.mark.parametrize(("dtype", "width"), [("float32", 40_000), ("bfloat16", 50_001)])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_blocks_that_share_a_row_give_the_bits_of_one(library, direction, dtype, width):
    inputs = mixed_rows(OPS["add_layer_norm", direction], dtype, width)
    shared = Emulated(library, limits=planner.Limits(18, H100.shared_bytes))
    assert bits(run(shared, inputs)[0]) == bits(run(Emulated(library), inputs)[0])
    assert_tight(shared, inputs)


def test_streamed_rows_take_the_quick_path_too(emulated):
    make = maker(OPS["layer_norm", "backward"], "float32")
    run(emulated, make.step(make.normal(300, 777)))
    assert (emulated.passes["x"], emulated.passes["dy"]) == (3, 3)


@pytest.mark.parametrize("op", OPS.values(), ids=label)
def test_rows_behind_three_strides_are_gathered_first(emulated, op):
    make = maker(op, "float32")
    inputs = placed_by(lambda a: laid_out(a, "swapped"), make.call(make.ordinary(2, 3, 4, 16)))
    assert_tight(emulated, inputs)


def test_a_gpu_with_little_shared_memory_streams_the_row(library):
    make = maker(OPS["layer_norm", "backward"], "float32")
    inputs = make.call(make.ordinary(3, 8192))
    turing = Emulated(library, limits=planner.Limits(2, 64 << 10))
    assert bits(run(turing, inputs)[0]) == bits(run(Emulated(library), inputs)[0])
    assert not any(variant.vectors for variant in turing.launched)


def test_a_misaligned_out_is_written_in_place(emulated):
    x = Placed.of(np.float32([[1, 2, 4, 8] * 4] * 3)).array
    out = Placed.of(np.zeros_like(x), skew=1).array
    assert normops.layer_norm(x, out=out, backend=emulated) is out
    assert bits(out) == bits(normops.layer_norm(x, backend=emulated))


def test_an_element_across_a_boundary_is_refused(emulated):
    x = np.ndarray((2, 8), np.float32, np.zeros(80, np.uint8), offset=2)
    with pytest.raises(ValueError, match="multiple of its element size"):
        normops.layer_norm(x, backend=emulated)


@pytest.mark.parametrize(("rows", "width"), [(2**23 + 4, 1024), (2**23 + 4, 999), (2**33 + 128, 8)])
def test_offsets_have_64_bits(emulated, rows, width):
    """Only the last block runs, on the only rows that have memory behind them."""
    op = OPS["add_layer_norm", "forward"]
    schedule = planner.schedule(problem(op, (rows, width), "float16"), SMALL_GPU, True)
    (launch,), make = schedule.launches, maker(op, "float16")
    arrays = make.call(make.ordinary(launch.job.teams, width)).arrays
    results = [Memory().allocator(arrays["x"].shape, "float16", "cpu")() for _ in op.outputs]
    written = [np.zeros(result.nbytes, np.uint8) for result in results]
    skipped = (rows - launch.job.teams) * width * 2
    addresses = [
        arrays[n].ctypes.data - skipped * (n not in PARAMETERS) for n in packing.inputs(op)[:4]
    ]
    addresses += [result.ctypes.data - skipped for result in results]
    bounds = np.lib.array_utils.byte_bounds
    regions = [(*bounds(array), 0) for array in arrays.values()]
    regions += [(*bounds(a), flags.ctypes.data) for a, flags in zip(results, written, strict=True)]
    job = packing.packer(op, arrays)(*addresses, 0, 1e-5, launch.job.pack())
    emulated.launch(launch, job, regions, first_block=launch.blocks - 1)
    assert grading.judge(op, arrays, 1e-5, results).grade == "tight"
