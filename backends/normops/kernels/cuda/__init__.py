"""The GPU backend. `source` has the CUDA kernels."""
