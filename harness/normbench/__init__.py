"""Cross-validates and benchmarks normalization kernels. See `normbench --help`."""
