"""PyTorch's own kernels pass the core kinds."""

import pytest

import normops
from check_support import examine, failures
from planted import ALL

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


@pytest.fixture(autouse=True)
def one_thread():
    """Its 16-bit sums are then the longest."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("op", "direction", "dtypes"),
    [
        ("layer_norm", "forward", ALL),
        ("layer_norm", "backward", ALL),
        ("add_rms_norm", "forward", ["float32", "bfloat16"]),
        ("add_rms_norm", "backward", ["float32", "float16"]),
    ],
)
def test_torch_passes_every_core_kind(op, direction, dtypes):
    checks = examine("torch", ["core"], dtypes, ops=[op], directions=[direction])
    assert failures(checks) == []
    assert all(finding.cases for finding in checks.findings if finding.kind == "ordinary")


@pytest.mark.parametrize("seed", range(1, 4))
def test_its_16_bit_sums_over_repeated_rows_are_coarse_and_not_wrong(seed):
    checks = examine(
        "torch", ["combinations"], ["bfloat16"], seed, False, ["layer_norm"], ["backward"]
    )
    assert [finding.grade for finding in checks.findings] == ["coarse"]


def test_a_function_may_take_tensors():
    @normops.backend(arrays="torch", dtypes="bfloat16")
    def on_tensors(x, gamma, beta, eps):
        return torch.nn.functional.layer_norm(x, x.shape[-1:], gamma, beta, eps)

    checks = examine(on_tensors, ["parameters", "layouts"], ["bfloat16"], directions=["forward"])
    assert [finding.grade for finding in checks.findings] == ["tight", "tight"]
