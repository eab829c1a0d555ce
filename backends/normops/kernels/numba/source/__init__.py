"""The kernels that Numba compiles. They are imported only when the disk cache has no answer."""
