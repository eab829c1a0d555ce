"""Plans that a GPU accepts, and the fast ones where they are promised."""

import pytest
from cuda_support import H100, label, problem, variants

from normops.arrays import DTYPES
from normops.kernels.cuda import planner
from normops.operations import OPS

GPUS = [H100, planner.Limits(128, 99 << 10), planner.Limits(40, 64 << 10)]
WIDTHS = [*range(1, 70), *range(72, 70_000, 376), 10**7]


def first_launch(op, shape, dtype, aligned=True):
    return planner.schedule(problem(op, shape, dtype), H100, aligned).launches[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", list(OPS.values())[:4], ids=label)
def test_launches_are_within_the_limits_and_compiled_by_the_tests(op, dtype):
    for width in WIDTHS:
        for rows, limits in zip((10**10 // width, 1000, 1), GPUS, strict=True):
            for launch in planner.schedule(
                problem(op, (rows, width), dtype), limits, True
            ).launches:
                assert launch.variant in variants()
                assert 1 <= launch.blocks < 2**31
                assert launch.threads in range(32, launch.variant.threads + 1, 32)
                assert launch.shared_bytes <= limits.shared_bytes


@pytest.mark.parametrize(
    ("name", "direction", "dtype", "widest"),
    [
        ("layer_norm", "forward", "bfloat16", 32_768),
        ("layer_norm", "forward", "float32", 32_768),
        ("layer_norm", "forward", "float64", 8192),
        ("layer_norm", "backward", "bfloat16", 12_288),
        ("rms_norm", "backward", "bfloat16", 16_384),
        ("layer_norm", "backward", "float32", 8192),
        ("rms_norm", "backward", "float32", 12_288),
        ("layer_norm", "backward", "float64", 4096),
    ],
)
def test_the_documented_widths_are_read_once(name, direction, dtype, widest):
    op = OPS[name, direction]
    assert first_launch(op, (4096, widest), dtype).variant.vectors
    assert not first_launch(op, (4096, widest + 8), dtype).variant.vectors
    assert not first_launch(op, (4096, widest), dtype, aligned=False).variant.vectors


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_few_very_wide_rows_fill_the_gpu(direction):
    launches = planner.schedule(
        problem(OPS["layer_norm", direction], (2, 10**6), "float32"), H100, True
    ).launches
    assert min(launch.blocks for launch in launches) >= H100.multiprocessors


def test_shared_memory_that_cuda_reserves_is_counted():
    """Without it, three blocks of this size would seem to fit a multiprocessor of an RTX 4090."""
    launch = planner.schedule(
        problem(OPS["layer_norm", "backward"], (1 << 17, 3680), "bfloat16"), GPUS[1], True
    ).launches[0]
    assert 3 * launch.shared_bytes <= GPUS[1].shared_bytes < 3 * launch.shared_bytes + 2048
    assert launch.blocks <= 2 * GPUS[1].multiprocessors


def test_the_final_sums_of_narrow_rows_take_one_round_of_loads():
    finish = planner.schedule(
        problem(OPS["layer_norm", "backward"], (64, 1024, 64), "bfloat16"), H100, True
    ).launches[-1]
    assert finish.blocks == 8
    assert finish.job.shares <= planner.IN_FLIGHT * finish.threads // finish.job.tile


def test_backward_blocks_all_run_at_once():
    launch = first_launch(OPS["layer_norm", "backward"], (1 << 17, 4096), "bfloat16")
    assert launch.threads == 128
    assert 0.99 * 3 * 132 < launch.blocks <= 3 * 132
