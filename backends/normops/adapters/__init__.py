"""Makes backends of kernels as their authors wrote them."""
