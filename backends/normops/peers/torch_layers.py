"""Every form of a norm in PyTorch's own functions, as models write it. TorchScript can run it."""

# No postponed annotations: TorchScript reads them.
import torch
from torch import Tensor
from torch.nn import functional


def normalise(
    x: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centred: bool,
    offset: float,
    axis: int | None,
) -> Tensor:
    """With `axis`, the result has that axis innermost in memory."""
    if axis is not None:
        x = x.movedim(axis, -1)
    if weight is not None and offset != 0:
        wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
        if bias is not None:
            bias = bias.to(wide)
        y = _plain(x.to(wide), shape, weight.to(wide) + offset, bias, eps, centred).to(x.dtype)
    else:
        y = _plain(x, shape, weight, bias, eps, centred)
    return y if axis is None else y.movedim(-1, axis)


def _plain(
    x: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centred: bool,
) -> Tensor:
    if centred and eps is not None:
        return functional.layer_norm(x, shape, weight, bias, eps)
    assert not centred, "LayerNorm needs an eps"
    return functional.rms_norm(x, shape, weight, eps)
