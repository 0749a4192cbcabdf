"""`attend` on PyTorch's fused kernels where they apply, and on tiles elsewhere."""

import torch
from torch import Tensor

from kattn.backends.torch import fused, tiled
from kattn.runtime import widen


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    q, k, v = widen(query), widen(key), widen(value)
    # A GPU's fused kernel shares out queries, not keys, so a few rows would leave most of the card idle.
    few_rows = q.is_cuda and q.shape[:3].numel() < 2**14 and k.shape[2] > 4 * q.shape[2]
    kernel = fused.forward if fused.supports(q, v) and not few_rows else tiled.forward
    out, lse = kernel(q, k, v, bias, scale, is_causal)
    return out.to(query.dtype), lse


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    scale: float,
    is_causal: bool,
    wanted: list[bool],
) -> list[Tensor]:
    with torch.autocast(query.device.type, enabled=False):
        q, k, v = widen(query), widen(key), widen(value)
        *grads, grad_bias = tiled.backward(
            q, k, v, bias, widen(out), lse, widen(grad_out), grad_lse, scale, is_causal, wanted
        )
    return [grad.to(x.dtype) for grad, x in zip(grads, (query, key, value))] + [grad_bias]
