"""The part of the runtime that is itself compiled, and the compiler. It imports Numba."""
