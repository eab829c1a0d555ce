"""Cross-validates and benchmarks normalization kernels. The command line is `normbench --help`."""

from normbench.api import check, load, model, run
from normbench.errors import UsageError
from normbench.version import __version__

__all__ = ["UsageError", "__version__", "check", "load", "model", "run"]
