"""A model from Hugging Face or from a folder in its format, with inputs that suit it.

Only transformers' own classes are run, and only safetensors files are read.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import importlib.util
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from normbench import machine
from normbench.errors import UsageError
from normbench.models.subject import Phase, Subject, blaming

TOKENS, DECODER_TOKENS, IMAGE_SIZE, AUDIO_SAMPLES = 256, 16, 224, 32_000
_TEXT = (
    "The ferry left at dawn, and by noon the island had sunk behind the swell. Nobody on board "
    "spoke of the storm, though everyone had read the forecast. The cook, who had crossed this "
    "water 412 times, kept counting her plates. Why hurry? The harbour would not move. "
)
_CACHES = ("cache", "past_key_values", "cache_params")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".onnx")


def load(name: str, dtype: str, seed: int) -> Subject:
    if not importlib.util.find_spec("transformers"):
        raise UsageError("a Hugging Face model needs transformers: pip install 'normbench[models]'")
    config, cls = _config(name)
    with blaming(f"cannot build {name}"), torch.device("meta"):
        count = sum(parameter.numel() for parameter in cls(copy.deepcopy(config)).parameters())
    needed, free = count * getattr(torch, dtype or "float32").itemsize, machine.free_bytes()
    if needed > free:
        raise UsageError(f"{name} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    uncast = {}
    if dtype not in ("", "float32") and 4 * count < free / 2:
        whole = _subject(name, config, cls, "float32", seed)
        uncast = {phase: whole.output(phase) for phase in whole.phases}
        del whole
        gc.collect()
    subject = _subject(name, config, cls, dtype or "float32", seed)
    subject.uncast = uncast
    return subject


def _config(name: str) -> tuple[Any, Any]:
    """Its config, and the class of transformers that it names."""
    import transformers

    if Path(name).exists() and not Path(name, "config.json").is_file():
        raise UsageError(f"{name} is not a model's folder: it has no config.json")
    with _loading(name):
        described, _ = transformers.PretrainedConfig.get_config_dict(name)
    if (kind := described.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"transformers has no model of type {kind!r}, and a repository's own code is never "
            "run. Build the model in a function of yours, and name that as path.py:function"
        )
    if described.get("quantization_config"):
        raise UsageError(f"{name} is quantized; load it in a function, as path.py:function")
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, str(each), None) for each in config.architectures or ())
        fitting = (
            each
            for each in named
            if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
        )
        cls = next(fitting, None) or transformers.MODEL_MAPPING[type(config)]
    # A config may name a kernel on the hub for these, and that is a repository's code too.
    config._attn_implementation = config._experts_implementation = None
    return config, cls[0] if isinstance(cls, tuple) else cls


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UsageError(f"{name} has pickled weights, which are never opened; use safetensors")

    try:
        with _quietly(), mock.patch.object(torch, "load", refuse):
            yield
    except UsageError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load {name}: {type(error).__name__}: {cause}") from error


def _subject(name: str, config: Any, cls: Any, dtype: str, seed: int) -> Subject:
    notes, kind, config = [], getattr(torch, dtype), copy.deepcopy(config)
    with _loading(name), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if Path(name).is_dir() and not any(f.suffix in _WEIGHTS for f in Path(name).iterdir()):
            model = cls(config).to(kind)
            notes.append("The folder has no weights, so they are random.")
        else:
            safely = {"use_safetensors": True, "trust_remote_code": False}
            model, read = cls.from_pretrained(
                name, config=config, dtype=kind, output_loading_info=True, **safely
            )
            if missing := len(read["missing_keys"]):
                notes.append(f"{missing} of its weights are not in its files, and are random.")
    generator = torch.Generator().manual_seed(seed)
    inputs, note = _inputs(name, model.eval(), kind, generator)
    with blaming("the model's forward fails"), _quietly():
        return Subject(model, _phases(model, inputs), [*notes, note])


def _inputs(
    name: str, model: Any, dtype: torch.dtype, generator: torch.Generator
) -> tuple[dict[str, Tensor], str]:
    """Its main input, and a sentence on that."""
    config, key = model.config, model.main_input_name
    if key == "input_ids":
        tokens, what = _tokens(name, config.get_text_config(), generator)
        return {key: tokens}, f"The input is {tokens.shape[1]} {what}."
    if key == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = _crop_size(name) or getattr(vision, "image_size", None) or IMAGE_SIZE
        sides = (size, size) if isinstance(size, int) else tuple(size)
        values = _smooth((1, getattr(vision, "num_channels", 3), *sides), generator)
    elif key == "input_features" and hasattr(config, "max_source_positions"):
        values = _smooth((1, config.num_mel_bins, 2 * config.max_source_positions), generator) / 2
    elif key == "input_values" and hasattr(config, "conv_dim"):
        values = _smooth((1, 1, AUDIO_SAMPLES), generator)[0]
    else:
        raise UsageError(
            f"normbench cannot make up {key} for {name}; return the model and its inputs from a "
            "function, and name that as path.py:function"
        )
    shape = "x".join(map(str, values.shape))
    return {key: values.to(dtype)}, f"The input is smooth noise of shape {shape}."


def _crop_size(name: str) -> tuple[int, int] | None:
    """What its image processor would give it, which may be less than its config says."""
    from transformers.utils import cached_file

    with contextlib.suppress(UsageError), _loading(name):
        settings = json.loads(
            Path(cached_file(name, "preprocessor_config.json") or "").read_bytes()
        )
        if settings["do_center_crop"]:
            return settings["crop_size"]["height"], settings["crop_size"]["width"]
    return None


def _tokens(name: str, config: Any, generator: torch.Generator) -> tuple[Tensor, str]:
    """Real text where there is a tokenizer: only that brings out a model's outliers."""
    import transformers

    room = getattr(config, "max_position_embeddings", None) or 0
    count = max(1, min(TOKENS, room - 4)) if room > 0 else TOKENS  # Some skip a few positions.
    with contextlib.suppress(UsageError), _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokens = tokenizer(_TEXT * 8, verbose=False).input_ids[:count]
        if (
            len(set(tokens)) > count // 16
            and len(tokens) == count
            and max(tokens) < config.vocab_size
        ):
            return torch.tensor([tokens]), "tokens of English text"
    return torch.randint(config.vocab_size, (1, count), generator=generator), "random tokens"


def _smooth(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Noise in which neighbours are alike, as in an image or a sound."""
    coarse = torch.randn(*shape[:2], *(-(-n // 16) for n in shape[2:]), generator=generator)
    mode = "bilinear" if len(shape) == 4 else "linear"
    smooth: Tensor = torch.nn.functional.interpolate(coarse, shape[2:], mode=mode)
    return smooth + torch.randn(shape, generator=generator) / 8


def _phases(model: Any, inputs: dict[str, Tensor]) -> dict[str, Phase]:
    """For a model that generates: the prompt, and then one token on its cache."""
    config, key = model.config, "input_ids"
    if (
        config.is_encoder_decoder
        and "decoder_input_ids" in inspect.signature(model.forward).parameters
    ):
        key, start = "decoder_input_ids", getattr(config, "decoder_start_token_id", None) or 0
        inputs[key] = (
            start + torch.arange(DECODER_TOKENS)[None]
        ) % config.get_text_config().vocab_size
    if not model.can_generate() or key not in inputs:
        return {"forward": lambda: partial(model, **inputs)}
    last = (
        {"logits_to_keep": 1}
        if "logits_to_keep" in inspect.signature(model.forward).parameters
        else {}
    )
    prefill = partial(model, **inputs, **last, use_cache=True)
    returned = prefill()
    caches = [returned[name] for name in _CACHES if name in returned]
    names = [name for name in _CACHES if name in inspect.signature(model.forward).parameters]
    if not (caches and names):
        return {"forward": lambda: prefill}
    step: dict[str, Any] = {key: inputs[key][:, -1:]}
    if key == "decoder_input_ids":
        step["encoder_outputs"] = (returned["encoder_last_hidden_state"],)

    def decode() -> Callable[[], Any]:
        return partial(model, **step, **{names[0]: copy.deepcopy(caches[0])}, use_cache=True)

    decode()()  # Whatever it warns of once, it does here.
    return {"prefill": lambda: prefill, "decode": decode}
