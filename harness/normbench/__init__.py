"""Cross-validates and benchmarks normalization kernels. See `normbench --help`."""

__version__ = "0.1.0"
