"""Other libraries' kernels, each in the best form that the library offers."""
