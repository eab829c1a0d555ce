"""The emulator finds the bugs that it is trusted to find."""

import pytest
from cuda_emulator import Emulated, KernelFault
from cuda_support import maker, verdict

from normops.operations import OPS


def is_caught(backend, inputs):
    """NaN in a partial sum is put right by the careful path, which shows as a second pass."""
    try:
        return verdict(backend, inputs).grade == "wrong" or backend.passes["x"] > 1
    except KernelFault:  # Threads that disagree on a sum may part ways.
        return True


def ordinary(direction, *shape):
    make = maker(OPS["layer_norm", direction], "float32")
    return make.call(make.ordinary(*shape))


@pytest.mark.parametrize(
    ("edit", "inputs"),
    [
        (("team.cuh", "__syncthreads();", ""), ordinary("forward", 2, 2048)),
        (("block_sums.cuh", "__syncthreads();", ""), ordinary("backward", 64, 64)),
        (("team.cuh", "board ^= MOST_WARPS * SLOT;", ""), ordinary("backward", 40, 4096)),
        (
            ("block_sums.cuh", "Values) { return Values(0);", "Values old) { return old;"),
            ordinary("backward", 4, 64),
        ),
    ],
    ids=["no barrier in a team", "no barrier in a block", "one board", "shared memory not set"],
)
def test_races_and_stale_shared_memory_are_caught(build, library, edit, inputs):
    assert not is_caught(Emulated(library), inputs)
    faulty = build(edit)
    assert [is_caught(Emulated(faulty, seed), inputs) for seed in range(3)] == [True] * 3


@pytest.mark.parametrize(
    ("edit", "shape", "fault"),
    [
        (("if (j >= at.count) continue;", ""), (1, 37), "out of bounds"),
        (
            ("if (j >= at.count) continue;", ""),
            (7, 769),
            "second write|out of bounds",
        ),
        (("j < at.count ? read_scalar", "true ? read_scalar"), (1, 37), "out of bounds"),
        (("if (has(slot)) visit", "if (has(slot + 1)) visit"), (3, 64), "never written"),
        (("row + unsigned(first * BYTES)", "row + 4 + first * BYTES"), (3, 64), "misaligned"),
        (("if (team.wanted(failed))", "if (team.member == 0)"), (3, 64), "different things"),
    ],
    ids=["tail overrun", "into the next row", "read", "tail dropped", "misaligned", "divergence"],
)
def test_bad_accesses_are_faults(build, edit, shape, fault):
    file = "walks.cuh" if "slot" in edit[0] or "wanted" in edit[0] else "rows.cuh"
    with pytest.raises(KernelFault, match=fault):
        verdict(Emulated(build((file, *edit))), ordinary("forward", *shape))
