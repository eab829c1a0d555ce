"""RMSNorm in Triton, with one program for each row."""

import torch
import triton
import triton.language as tl

import normops


@triton.jit
def kernel(y, x, gamma, width, eps, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    inside = columns < width
    row = tl.load(x + start + columns, inside, 0).to(tl.float32)
    scale = tl.load(gamma + columns, inside, 0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(y + start + columns, row * rstd * scale, inside)


@normops.backend(arrays="torch", devices="cuda", op="rms_norm", dtypes="float32", strided=False)
def rms_norm(x, gamma, eps):
    assert x.is_cuda
    y, width = torch.empty_like(x), x.shape[-1]
    kernel[(x.numel() // width,)](y, x, gamma, width, eps, triton.next_power_of_2(width))
    return y
