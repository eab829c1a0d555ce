"""The code that Numba compiles. It is imported only when the disk cache has no answer."""
