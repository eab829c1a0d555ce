"""The command line, a thin layer over `normbench.api`."""

from normbench.cli.options import app

__all__ = ["app"]
