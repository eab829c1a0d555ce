"""Drop-in replacements for PyTorch's LayerNorm and RMSNorm."""

from normops.nn.modules import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm

# Pickles of patched models name _blank and _do_nothing here.
from normops.nn.patching import _blank, _do_nothing, patch, recognise, unpatch  # noqa: F401
from normops.pytorch.norms import Norm
from normops.pytorch.watching import NotSwappableError

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "LayerNorm",
    "Norm",
    "NotSwappableError",
    "RMSNorm",
    "patch",
    "recognise",
    "unpatch",
]
