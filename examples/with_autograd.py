"""RMSNorm as a torch.autograd.Function. It needs nothing from normops."""

import torch


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, X, W, eps):
        wide = X.float()
        rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(X, W, rstd)
        return (wide * rstd * W).to(X.dtype)

    @staticmethod
    def backward(ctx, dY):
        X, W, rstd = ctx.saved_tensors
        xhat, g = X.float() * rstd, dY.float() * W
        dX = rstd * (g - xhat * (g * xhat).mean(-1, keepdim=True))
        return dX, (dY * xhat).reshape(-1, len(W)).sum(0), None
