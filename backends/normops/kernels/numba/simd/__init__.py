"""SIMD vectors and rows of them, as types that compiled code can use."""
