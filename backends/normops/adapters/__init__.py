"""Makes backends of kernels as their authors wrote them."""

from normops.adapters.routes import adapt, backend, native

__all__ = ["adapt", "backend", "native"]
