"""Real models with `normops.nn.patch` against the originals: agreement, then end-to-end time.

python benchmarks/models.py [--model NAME]... [--threads N] [--seconds S]

It needs `transformers`, and downloads the models from Hugging Face.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch.nn import functional

import normops

MODELS = ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"]
TEXT = (
    "The ferry left at dawn, and by noon the island had sunk behind the swell. "
    "Nobody on board spoke of the storm, though everyone had read the forecast. "
)
TRAINING_STEPS = 10
FEWEST_ROUNDS = 6


def load(name: str) -> tuple[Any, torch.Tensor]:
    """The model without dropout, and 512 tokens for it. An encoder gets a new tagging head."""
    torch.manual_seed(0)
    causal = transformers.AutoConfig.from_pretrained(name).model_type == "gpt2"
    kind = "AutoModelForCausalLM" if causal else "AutoModelForTokenClassification"
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT * 20, verbose=False).input_ids
    return model.eval(), torch.tensor([tokens[:512]])


def backward(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Logits and loss, with the gradients left in the model. A tagger predicts token parity."""
    model.zero_grad()
    logits = model(tokens).logits[0]
    loss: Any = functional.cross_entropy(logits[:-1], tokens[0, 1:] % logits.shape[-1])
    loss.backward()
    return logits.detach(), loss.item()


def patched(model: Any) -> Any:
    """A patched twin on the same parameters, so that their place in memory favours neither."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    if not normops.nn.patch(twin):
        raise SystemExit("the model has no layer that patch replaces")
    return twin


def observe(model: Any, tokens: torch.Tensor) -> list[torch.Tensor]:
    """Logits, all gradients, and the losses of a short training run. It trains the model."""
    logits, _ = backward(model, tokens)
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(TRAINING_STEPS):
        losses.append(backward(model, tokens)[1])
        optimiser.step()
    return [logits, gradients, torch.tensor(losses, dtype=torch.float64)]


def agreement(model: Any, tokens: torch.Tensor) -> Table:
    """The model in float64 shows how large a difference float32 rounding explains."""
    exact = observe(copy.deepcopy(model).double(), tokens)
    original = observe(copy.deepcopy(model), tokens)
    ours = observe(patched(copy.deepcopy(model)), tokens)
    table = Table(
        "",
        "patched - original",
        "patched - float64",
        "original - float64",
        title="Largest difference over largest value",
        caption=f"The loss went from {ours[2][0]:.4f} to {ours[2][-1]:.4f}.",
    )
    for name, a, b, c in zip(("logits", "gradients", "losses"), ours, original, exact, strict=True):
        gaps = [(p - q).abs().max() / c.abs().max() for p, q in [(a, b), (a, c), (b, c)]]
        table.add_row(name, *(f"{gap:.1e}" for gap in gaps))
    return table


def infer(model: Any, tokens: torch.Tensor) -> object:
    with torch.inference_mode():
        return model(tokens)


def benchmark(
    task: Callable[[Any, torch.Tensor], object],
    models: list[Any],
    tokens: torch.Tensor,
    seconds: float,
) -> list[list[float]]:
    """Seconds per call of each of two models, in rounds whose order alternates."""
    for model in models:
        task(model, tokens)
    samples: list[list[float]] = [[], []]
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples[0]) < FEWEST_ROUNDS:
        for side in (0, 1, 1, 0):
            start = time.perf_counter()
            task(models[side], tokens)
            samples[side].append(time.perf_counter() - start)
    return samples


def timing(model: Any, tokens: torch.Tensor, seconds: float) -> Table:
    table = Table("", "original, ms", "patched, ms", "ratio", "quartiles", title="Median time")
    models = [model, patched(model)]
    tasks: list[tuple[str, Callable[[Any, torch.Tensor], object], int]] = [
        ("inference, 1 token", infer, 1),
        ("inference, 512 tokens", infer, 512),
        ("training, 512 tokens", backward, 512),
    ]
    for name, task, length in tasks:
        before, after = benchmark(task, models, tokens[:, :length], seconds)
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(after, before, strict=True))
        times = [f"{statistics.median(side) * 1e3:,.2f}" for side in (before, after)]
        table.add_row(name, *times, f"{ratio:.3f}", f"{low:.3f} to {high:.3f}")
    return table


def inside_layers(model: Any, tokens: torch.Tensor, seconds: float) -> Table:
    """Between matrix products, a layer's code and data have left the cache."""
    table = Table("", "original, us", "patched, us", "ratio", title="Median time in a LayerNorm")
    original = copy.deepcopy(model)
    models = [original, patched(original)]
    clocks: list[list[float]] = [[], []]
    for twin, clock in zip(models, clocks, strict=True):
        for layer in twin.modules():
            if isinstance(layer, torch.nn.LayerNorm):
                layer.forward = partial(clocked, layer.forward, clock)
    for length in (1, 512):
        benchmark(infer, models, tokens[:, :length], seconds)
        before, after = (statistics.median(clock) * 1e6 for clock in clocks)
        table.add_row(f"tokens: {length}", f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}")
        for clock in clocks:
            clock.clear()
    return table


def clocked(forward: Callable[..., Any], clock: list[float], x: torch.Tensor) -> Any:
    start = time.perf_counter()
    y = forward(x)
    clock.append(time.perf_counter() - start)
    return y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a GPT-2 or BERT, by name or folder")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=20.0, help="for each timing")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    console = Console()
    for name in options.model or MODELS:
        model, tokens = load(name)
        console.rule(f"{name}, threads: {options.threads}")
        console.print(agreement(model, tokens[:, :64]))
        console.print(timing(model, tokens, options.seconds))
        console.print(inside_layers(model, tokens, options.seconds / 4))


if __name__ == "__main__":
    main()
