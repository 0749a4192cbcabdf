"""`banded` on blocks of queries, each with its own copy of the keys that it sees."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kattn.runtime import LOG2E, add_rows, fake_attention, spans, tile_elements, wide, widen

_BLOCK = 64


class _Tile:
    """Some rows of the batch and n blocks of their queries, each block with its own copy of the keys it sees."""

    def __init__(
        self,
        rows: slice,
        tokens: slice,
        limits: tuple[Tensor, Tensor],
        key: Tensor,
        bias: Tensor | None,
        span: int,
        first: int,
    ):
        self.rows, self.tokens, self.heads = rows, tokens, key.shape[1]
        self.block = min(_BLOCK, tokens.stop - tokens.start)
        start, stop = (x[rows, tokens].unflatten(1, (-1, self.block))[..., None] for x in limits)  # [b, n, C, 1]
        slots = torch.arange(first + span, device=key.device)
        index = torch.where(slots < first, slots, start[:, :, :1] + slots - first)  # [b, n, 1, S]
        visible = (index < stop) & ((index >= start) | (slots < first))
        index = index.clamp(max=key.shape[2] - 1)
        own = 0.0 if bias is None else bias[rows, 0].gather(1, index.flatten(1)).view_as(index)
        self.bias = torch.where(visible, own, -math.inf)[:, :, None, None]
        offsets = torch.arange(rows.start, rows.stop, device=key.device)[:, None, None, None] * self.heads
        heads = offsets + torch.arange(self.heads, device=key.device)[:, None]
        self.index = heads * key.shape[2] + index  # [b, n, Hkv, S]

    def keys(self, x: Tensor) -> Tensor:
        """[b, n, Hkv, S, D] from a contiguous `x`."""
        return widen(x.flatten(0, 2).index_select(0, self.index.flatten())).unflatten(0, self.index.shape)

    def view(self, x: Tensor) -> Tensor:
        """[b, n, Hkv, G, C, D] from [B, H, Lq, D]."""
        blocks = x[self.rows, :, self.tokens].unflatten(2, (-1, self.block)).unflatten(1, (self.heads, -1))
        return blocks.permute(0, 3, 1, 2, 4, 5)

    def queries(self, x: Tensor) -> Tensor:
        return widen(self.view(x)).flatten(3, 4)

    def put(self, x: Tensor, rows: Tensor) -> None:
        self.view(x).copy_(rows.unflatten(3, (-1, self.block)))

    def logits(self, queries: Tensor, keys: Tensor) -> Tensor:
        logits = queries @ keys.mT
        logits.unflatten(3, (-1, self.block)).add_(self.bias)
        return logits


def _tiles(
    query: Tensor, key: Tensor, bias: Tensor | None, start: Tensor, stop: Tensor, width: int, first: int
) -> Iterator[_Tile]:
    batch, heads, length, _ = query.shape
    span = min(width + min(_BLOCK, length) - 1, key.shape[2])
    blocks = max(tile_elements(key.device) // (heads * _BLOCK * (first + span)), 1)
    whole = length - length % _BLOCK
    parts = [*spans(whole, blocks * _BLOCK), *([slice(whole, length)] if whole < length else [])]
    for rows in spans(batch, max(blocks * _BLOCK // length, 1)):
        yield from (_Tile(rows, tokens, (start, stop), key, bias, span, first) for tokens in parts)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    start: Tensor,
    stop: Tensor,
    width: int,
    first: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    out, lse = fake_attention(query, key, value)
    key, value = key.contiguous(), value.contiguous()
    for tile in _tiles(query, key, bias, start, stop, width, first):
        logits = tile.logits(tile.queries(query) * (scale * LOG2E), tile.keys(key))
        peak = logits.amax(-1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
        total = logits.sub_(peak).exp2_().sum(-1, keepdim=True)
        tile.put(out, (logits @ tile.keys(value)).div_(total.clamp(min=1)))
        tile.put(lse[..., None], total.log_().add_(peak, alpha=1 / LOG2E))
    return out, lse


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    start: Tensor,
    stop: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    width: int,
    first: int,
    scale: float,
) -> list[Tensor]:
    key, value, grad_query = key.contiguous(), value.contiguous(), query.new_empty(query.shape)
    grad_key, grad_value = (torch.zeros_like(x, dtype=wide(x.dtype)) for x in (key, value))
    lse = lse.masked_fill(lse == -math.inf, math.inf)[..., None] * LOG2E  # a row that saw no key weighs nothing
    with torch.autocast(query.device.type, enabled=False):
        for tile in _tiles(query, key, bias, start, stop, width, first):
            queries, keys, grad = tile.queries(query) * (scale * LOG2E), tile.keys(key), tile.queries(grad_out)
            weights = tile.logits(queries, keys).sub_(tile.queries(lse)).exp2_()
            baseline = torch.linalg.vecdot(grad, tile.queries(out))[..., None] - tile.queries(grad_lse[..., None])
            add_rows(grad_value.flatten(0, 2), tile.index.flatten(), (weights.mT @ grad).flatten(0, 3))
            grad_logits = weights.mul_((grad @ tile.keys(value).mT).sub_(baseline))
            tile.put(grad_query, (grad_logits @ keys).mul_(scale))
            add_rows(grad_key.flatten(0, 2), tile.index.flatten(), (grad_logits.mT @ queries).flatten(0, 3))
    return [grad_query, grad_key.div_(LOG2E).to(key.dtype), grad_value.to(value.dtype)]
