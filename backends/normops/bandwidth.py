"""The fastest plain copies that the CPU kernels' threads and stores can make."""

from normops.kernels.numba.bandwidth import copies

__all__ = ["copies"]
