import json

import pytest

from normbench.config import settings as config
from normbench.config import sweeps
from normbench.errors import UsageError

TEXT = 'dtypes = "float16"\nshapes = ["2x3x4", [5, 6]]\neps = 0\n'


def load(tmp_path, content):
    path = tmp_path / "mine.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load(str(path))


@pytest.mark.parametrize("name", config.presets())
def test_presets_have_shapes_and_survive_being_stored(name):
    settings = config.load(name)
    assert all(block.shapes for block in settings.blocks)
    assert config.validated(json.loads(json.dumps(settings.model_dump())), "stored") == settings


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    plain = load(tmp_path, TEXT)
    assert (plain.dtypes, list(plain.shapes.values())) == (("float16",), [(2, 3, 4), (5, 6)])
    assert load(tmp_path, TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == plain


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('dtpyes = ["float32"]', "'dtpyes' is not a key here; did you mean 'dtypes'"),
        ('dtypes = ["float23"]', "dtypes: 'float23' is not known"),
        ('shapes = ["8x0x4"]', "'8x0x4' is not a shape"),
        ("shapes = [8, 512, 768]", "8 is not a shape"),
        ("eps = -1", "eps: Input should be greater than or equal to 0"),
        ("eps = nan", "eps: "),
        ("threads = true", "threads: entry 1"),
        ('kinds = ["ofset"]', "'ofset'"),
        ("[[sweep]]\neps = 1", "sweep: entry 1: 'eps' is not a key here"),
        ("shapes = [", "cannot read"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, cause):
    with pytest.raises(UsageError, match=r"mine\.toml") as raised:
        load(tmp_path, content)
    assert cause in str(raised.value)


def test_options_beat_blocks_and_blocks_beat_the_top(tmp_path):
    settings = load(tmp_path, 'dtypes = "float16"\n[[sweep]]\ndtypes = "float64"\n[[sweep]]\n')
    assert [block.dtypes for block in settings.blocks] == [("float64",), ("float16",)]
    changed = settings.overridden({"dtypes": ["bfloat16"]})
    assert [block.dtypes for block in changed.blocks] == [("bfloat16",)] * 2


def test_paths_are_relative_to_the_file(tmp_path):
    settings = load(tmp_path, 'backends = ["numpy", "k.py:f"]\ninput = "x.npy"')
    assert settings.backends == ("numpy", f"{tmp_path / 'k.py'}:f")
    assert settings.input == (str(tmp_path / "x.npy"),)


def test_an_endless_sweep_is_refused():
    everything = dict.fromkeys(
        ["ops", "directions", "dtypes", "layouts", "inputs", "devices"], "all"
    )
    shapes = [[size] for size in range(1, 1000)]
    with pytest.raises(UsageError, match="at most 100,000 cases"):
        sweeps.expand([config.validated({**everything, "threads": 1, "shapes": shapes}, "")], 0)
