"""Checks installed kernels as they are: transformers' norm classes, and Liger's in the interpreter.

    python benchmarks/real_kernels.py [--only TEXT] [--out DIR]

Classes with the same code are checked once. Each check is stored, with its reproducers.
"""

import argparse
import ast
import importlib.util
import re
import time
from collections import Counter, defaultdict
from pathlib import Path

import normbench

LIGER = [
    "liger_kernel.ops.layer_norm:LigerLayerNormFunction",
    "liger_kernel.ops.rms_norm:LigerRMSNormFunction",
    "liger_kernel.ops.fused_add_rms_norm:LigerFusedAddRMSNormFunction",
]
NORM = re.compile(r"(layer_?norm|rms_?norm)(\dd|\dP|NoScale|Zero\w*|Channels\w*)?$", re.IGNORECASE)
NOT_PLAIN = re.compile("Gated|Ada|Group|Conv(?!Ne)|Encoder")
"""A gate, a modulation, groups of channels, a convolution or a whole encoder."""


def transformers_classes():
    """For each distinct piece of code, the classes that have it."""
    root = Path(importlib.util.find_spec("transformers").origin).parent
    found = defaultdict(list)
    for path in sorted(root.glob("models/*/modeling_*.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for node in ast.parse(path.read_bytes()).body:
            is_norm = isinstance(node, ast.ClassDef) and NORM.search(node.name)
            if is_norm and not NOT_PLAIN.search(node.name):
                found[essence(node)].append(f"{module}:{node.name}")
    return list(found.values())


def essence(node):
    """A class's code without its name, its docstrings and its annotations."""
    node = ast.parse(ast.unparse(node).replace(node.name, "Norm"))
    for each in ast.walk(node):
        if isinstance(each, ast.ClassDef | ast.FunctionDef):
            kept = (s for s in each.body if getattr(s, "name", "") != "extra_repr")
            each.body = [s for s in kept if not isinstance(getattr(s, "value", 0), ast.Constant)]
        for field in {"returns", "annotation"} & set(each._fields):
            setattr(each, field, None)
    return ast.dump(node)


def outcome(result):
    """In a word, and then in full."""
    checks = result.checks
    failing = checks[checks.fails]
    if (failing.kind == "loading").any():
        return "not taken", failing.detail.iloc[0].partition("\n")[0]
    if len(failing):
        told = failing[failing.reproducer != ""].drop_duplicates("kind")
        lines = [
            f"{f.kind}, {f.direction}, {f.dtype}: {f.detail}. {f.cause}" for f in told.itertuples()
        ]
        return "fails", "\n    ".join(["", *lines])
    return "passes" if result.ok else "incomplete", result.problem


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the names to check")
    parser.add_argument(
        "--out", type=Path, default=Path(time.strftime("results/real-%Y%m%d-%H%M%S"))
    )
    options, totals = parser.parse_args(), Counter()
    for first, *others in [*([name] for name in LIGER), *transformers_classes()]:
        if re.search(options.only, first):
            name, start = first.rpartition(":")[2], time.monotonic()
            folder = options.out / first.split(".")[-1].replace(":", "-")
            result = normbench.check(first, directions="all", kinds="core", out=folder)
            word, reason = outcome(result)
            totals[word] += 1 + len(others)
            (seen, *_) = result.stored.checks.notes.get(first, [""])
            alike = f" and {len(others)} alike" * bool(others)
            took = time.monotonic() - start
            print(f"{name}{alike}: {word} ({took:.0f} s). {seen} {reason}", flush=True)
    print(", ".join(f"{word}: {count}" for word, count in totals.items()))


if __name__ == "__main__":
    main()
