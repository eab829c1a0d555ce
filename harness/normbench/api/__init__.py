"""normbench from Python. The command line is a thin layer over these functions."""

from normbench.api.functions import check, load, model, run

__all__ = ["check", "load", "model", "run"]
