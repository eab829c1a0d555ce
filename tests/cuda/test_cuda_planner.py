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
        ("layer_norm", "forward", "float64", 16_384),
        ("layer_norm", "backward", "bfloat16", 12_288),
        ("rms_norm", "backward", "bfloat16", 16_384),
        ("layer_norm", "backward", "float32", 12_288),
        ("layer_norm", "backward", "float64", 4096),
    ],
)
def test_the_documented_widths_are_read_once(name, direction, dtype, widest):
    op = OPS[name, direction]
    assert first_launch(op, (4096, widest), dtype).variant.vectors
    assert not first_launch(op, (4096, widest + 8), dtype).variant.vectors
    assert not first_launch(op, (4096, widest), dtype, aligned=False).variant.vectors


def test_backward_blocks_all_run_at_once():
    launch = first_launch(OPS["layer_norm", "backward"], (1 << 17, 4096), "bfloat16")
    assert launch.threads == 128
    assert 0.99 * 3 * 132 < launch.blocks <= 3 * 132
