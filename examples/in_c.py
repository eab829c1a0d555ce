"""A C kernel, with its eps fixed in the source."""

import normops

layer_norm = normops.native(
    "norm.c",
    forward="norm_forward(y, mean, rstd, x, gamma, beta, rows, width)",
    backward="norm_backward(dx, dgamma, dbeta, dy, x, gamma, mean, rstd, rows, width)",
    flags=["-O3", "-march=native"],
    eps=1e-5,
)
