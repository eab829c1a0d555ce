"""Both directions in one backend: PyTorch's own kernels, with the statistics that they save."""

import torch

import normops


@normops.backend(arrays="torch", dtypes="float32", mixed=False, saves=True)
def layer_norm(x, gamma, beta, eps):
    return torch.native_layer_norm(x, gamma.shape, gamma, beta, eps)  # y, mean, rstd


@layer_norm.backward
def gradients(dy, x, gamma, eps, mean, rstd):
    kernel = torch.ops.aten.native_layer_norm_backward.default
    return kernel(dy, x, gamma.shape, mean, rstd, gamma, gamma, (True, True, True))
