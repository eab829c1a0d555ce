"""Import this before loading a saved graph that holds normops' operators."""

from normops.pytorch import format_1, operators

__all__ = ["format_1", "operators"]
