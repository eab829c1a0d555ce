"""Kernels in C, C++ and CUDA."""
