"""PyTorch's private kernels, chiefly those that unlike SDPA return the log-sum-exp. No other file calls them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def supports(query: Tensor, value: Tensor) -> bool:
    if query.device.type == "cpu":
        return query.shape[-1] == value.shape[-1]
    return (
        query.is_cuda
        and query.dtype == torch.float32
        and query.shape[-1] % 4 == value.shape[-1] % 4 == 0
        and max(query.shape[:2]) < 2**16  # batch and heads are grid dimensions
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    if bias is not None and bias.shape[1] > 1 and group > 1:
        bias = bias.repeat_interleave(group, 1)
    out, lse = (_cuda if query.is_cuda else _cpu)(query, key, value, bias, scale, is_causal)
    if bias is not None:
        # The kernels give a row with no visible key a log-sum-exp of zero.
        hidden = bias == -math.inf
        blind = (~hidden).cumsum(-1) == 0 if is_causal else hidden.all(-1, keepdim=True)
        lse = lse.masked_fill(blind, -math.inf)
    return out, lse


def _cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    # The kernel assumes, without checking, that rows are dense and do not overlap.
    query, key, value = (
        x if x.stride(-1) == 1 and x.stride(-2) >= x.shape[-1] else x.clone(memory_format=torch.contiguous_format)
        for x in (query, key, value)
    )
    mask = None if bias is None else bias[:, :, None].contiguous()
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale
    )


def _cuda(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    batch, heads, rows, _ = query.shape
    keys = key.shape[2]
    if key.shape[1] != heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    query, key, value = (_aligned(x) for x in (query, key, value))
    if bias is not None:
        bias = _aligned(F.pad(bias, (0, -keys % 16)))[:, :, None, :keys].expand(batch, heads, rows, keys)
    out, lse, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, bias, True, 0.0, is_causal, scale=scale
    )
    return out, lse[:, :, :rows]


def _aligned(x: Tensor) -> Tensor:
    aligned = x.stride(-1) == 1 and all(n % 4 == 0 for n in (*x.stride()[:-1], x.storage_offset()))
    return x if aligned else x.clone(memory_format=torch.contiguous_format)
