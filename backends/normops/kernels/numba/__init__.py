"""The tuned CPU backend. `source` has the kernels, and `simd` the vector types they use."""
