"""A kernel that declares its operation, its kind of array and its dtypes."""

import torch

import normops


@normops.backend(op="rms_norm", arrays="torch", dtypes=["float32", "bfloat16"])
def rms_norm(x, gamma, eps):
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (gamma * wide * rstd).to(x.dtype)
