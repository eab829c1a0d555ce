"""normbench model on small models. Nothing is downloaded, and no time is asserted."""

import json
import tomllib

import pytest

import normbench
from check_support import invoke

torch = pytest.importorskip("torch")
BRIEF = "--budget", "0.01"

MODELS = """
import torch, normops
from torch import nn

class Naive(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight

class ClampedNorm(Naive):
    def forward(self, x):
        return super().forward(x).clamp(-9, 9)

def mixed():
    torch.manual_seed(0)
    layers = Naive(), ClampedNorm(), nn.TransformerEncoderLayer(32, 2, 8, batch_first=True)
    return nn.Sequential(*layers, nn.LayerNorm((5, 32))), 400 * torch.randn(2, 5, 32)

def no_norm():
    return nn.Linear(3, 3), {"input": torch.ones(3)}

def failing():
    return nn.LayerNorm(3), (torch.ones(4),)

def no_inputs():
    return nn.LayerNorm(3)

@normops.backend(arrays="torch", op="rms_norm")
def no_gamma_nor_root(x, gamma, eps):
    return x / x.square().mean(-1, keepdim=True)
"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODELS)


def test_it_finds_grades_times_and_stores():
    result = normbench.model("m.py:mixed", ["numba", "torch"], budget=0.01, out="out")
    assert result.ok
    groups = {(g.layer_class, g.op, g.shape, g.calls, g.reason) for g in result.stored.model.groups}
    assert groups == {
        ("Naive", "rms_norm", "2x5x32", 1, ""),
        ("ClampedNorm", "", "2x5x32", 1, "it calls clamp"),
        ("LayerNorm", "layer_norm", "2x5x32", 2, ""),
        ("LayerNorm", "layer_norm", "2x160", 1, ""),
    }
    assert list(result.checks[result.checks.backend == "numba"].kind) == [
        "0",
        "2.norm1",
        "2.norm2",
        "3",
    ]
    assert list(result.results.backend) == ["own code", "numba", "torch"] * 3
    assert result.results.speedup_low.notna().all()
    assert all(each.output_change < 1e-5 for each in result.stored.model.whole[1:])
    assert repr(normbench.load("out")) == repr(result)
    assert "ClampedNorm would not be swapped" in (result.folder / "report.html").read_text()
    sweeps = tomllib.loads((result.folder / "shapes.toml").read_text())["sweep"]
    assert [list(each["shapes"].values()) for each in sweeps] == [["2x5x32"], ["2x5x32", "2x160"]]
    assert normbench.run("numpy", config="out/shapes.toml", budget=0.01, out="run").ok
    assert invoke("report", "out", "run", cwd=".").returncode == 0
    assert invoke("compare", "out", "out", cwd=".").returncode == 0


def test_a_cast_shows_which_layer_breaks():
    result = normbench.model("m.py:mixed", dtypes="float16", budget=0.01)
    wrong = result.checks[result.checks.fails]
    assert (result.status, list(wrong.backend), list(wrong.kind)) == (1, ["own code"], ["0"])
    assert result.stored.model.cast_change["forward"] > 0.1


def test_a_wrong_backend_is_not_timed_and_its_reproducer_replays():
    done = invoke("model", "m.py:mixed", "--backend", "m.py:no_gamma_nor_root", *BRIEF, cwd=".")
    assert done.returncode == 1
    assert "no_gamma_nor_root runs the norms" not in done.stdout
    replay = next(line for line in done.stdout.splitlines() if "--backend" in line).split()[2:]
    assert invoke(*replay, cwd=".").returncode == 1


def test_the_callers_model_is_left_as_it_was():
    model = torch.nn.Sequential(torch.nn.LayerNorm(8))
    attributes = set(vars(model[0]))
    assert normbench.model(lambda: (model, torch.randn(3, 8)), budget=0.01).ok
    assert (type(model[0]), set(vars(model[0]))) == (torch.nn.LayerNorm, attributes)


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("m.py:no_norm", "runs no norm layer"),
        ("m.py:failing", "the model's forward fails: RuntimeError"),
        ("m.py:no_inputs", "must return (model, inputs)"),
        ("m.py:mixd", "did you mean mixed"),
        ("m.py", "name the function"),
    ],
)
def test_a_bad_model_gets_a_clear_error_and_leaves_nothing(source, told, tmp_path):
    done = invoke("model", source, "--out", "out", cwd=".")
    assert (done.returncode, told in done.stderr, (tmp_path / "out").exists()) == (2, True, False)


@pytest.fixture
def llama(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_a_language_model_runs_prefill_and_decode(llama):
    groups = normbench.model(llama, budget=0.01).stored.model.groups
    found = [(g.phase, g.shape, g.calls) for g in groups]
    assert found == [("prefill", "1x256x16", 3), ("decode", "1x1x16", 3)]


def test_a_config_alone_gives_random_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "image_size": 32}
    transformers.ConvNextConfig(**sizes).save_pretrained(tmp_path / "c")
    record = normbench.model("c", budget=0.01).stored.model
    assert {(g.op, g.reason) for g in record.groups} == {
        ("layer_norm", ""),
        ("layer_norm:axis=1", ""),
    }
    assert "random" in record.notes[0]


def test_neither_pickles_nor_a_repositorys_code_are_run(llama, tmp_path):
    (llama / "model.safetensors").unlink()
    torch.save({}, llama / "pytorch_model.bin")
    with pytest.raises(normbench.UsageError, match="safetensors"):
        normbench.model(llama)
    (llama / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (llama / "config.json").write_text(json.dumps(config))
    with pytest.raises(normbench.UsageError, match="own code is never run"):
        normbench.model(llama)
    assert not (tmp_path / "ran").exists()
