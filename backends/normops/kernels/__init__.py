"""Our own kernels: portable NumPy, Numba for the CPU, and CUDA."""
