"""Exact sliding-window attention that costs only its window."""

import torch
import torch.nn.functional as F
from torch import Tensor


def window_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    before: int,
    after: int,
    scale: float,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
) -> Tensor:
    """Position i attends to real keys of its document from i - before to i + after. Lq == Lk.

    The rows are laid end to end and cut into blocks of queries, each with an overlapping view of the keys.
    """
    batch, heads, length, _ = query.shape
    block = 64 if before + after <= 512 else 256
    span, tail = before + block + after, -(batch * length) % block

    def blocks(x: Tensor, fill: int = 0) -> Tensor:
        return (
            F.pad(x, (0, 0) * (x.ndim - 1) + (0, tail), value=fill).unflatten(0, (-1, block))
            if tail
            else x.unflatten(0, (-1, block))
        )

    def windows(x: Tensor, fill: int = 0) -> Tensor:
        return F.pad(x, (0, 0) * (x.ndim - 1) + (before, after + tail), value=fill).unfold(0, span, block)

    documents = torch.arange(batch, device=query.device)[:, None].expand(batch, length)
    if segment_ids is not None:
        documents = documents + batch * (segment_ids - segment_ids.min())
    owners = documents if key_mask is None else documents.masked_fill(~key_mask, -1)
    band = torch.ones(block, span, dtype=torch.bool, device=query.device).triu().tril(before + after)
    mask = (blocks(documents.flatten(), -2)[:, :, None] == windows(owners.flatten(), -1)[:, None]) & band

    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    if query.is_cuda and key.shape[1] != heads:  # its masked kernels take no grouped heads
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    out = F.scaled_dot_product_attention(
        blocks(query).transpose(1, 2),
        windows(key).mT,
        windows(value).mT,
        mask[:, None],
        scale=scale,
        enable_gqa=key.shape[1] != heads,
    )
    return out.transpose(1, 2).flatten(0, 1)[: batch * length].unflatten(0, (batch, length)).transpose(1, 2)
