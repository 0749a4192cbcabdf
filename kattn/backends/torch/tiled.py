"""`attend` from matrix products on tiles, for any device. Also its backward pass, as no fused kernel of
PyTorch's differentiates a log-sum-exp."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kattn.runtime import LOG2E, head_blocks, spans, tile_elements

_MOST_AFRESH = 1024  # keys


def _tiles(query: Tensor, key: Tensor, columns: int) -> Iterator[tuple[slice, slice, slice]]:
    """Batch rows, key heads and query rows of a grouped query [B, Hkv, G, Lq, D], `columns` keys at a time."""
    batch, heads, group, length, _ = query.shape
    budget = tile_elements(key.device) // (columns * group)
    rows = min(length, max(budget, 16))
    return ((b, h, r) for b, h in head_blocks(batch, heads, budget // rows) for r in spans(length, rows))


def _logits(query: Tensor, key: Tensor, bias: Tensor | None, diagonal: int | None) -> Tensor:
    """[b, h, G · rows, columns]. With `diagonal`, row i sees columns up to i + diagonal."""
    logits = query.flatten(2, 3) @ key.mT
    if bias is not None:
        logits += bias[:, :, None]
    if diagonal is not None and diagonal < key.shape[2] - 1:
        future = logits.new_full((query.shape[3], key.shape[2]), -math.inf).triu_(diagonal + 1)
        logits.unflatten(2, query.shape[2:4]).add_(future)
    return logits


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    query = query.unflatten(1, (key.shape[1], -1))
    out = query.new_empty(*query.shape[:-1], value.shape[-1])
    lse = query.new_empty(query.shape[:-1])
    bias = None if bias is None else bias.expand(key.shape[:3])
    for b, h, rows in _tiles(query, key, key.shape[2]):
        mine, seen = (b, h, slice(None), rows), (b, h, slice(rows.stop if is_causal else None))
        diagonal = rows.start if is_causal else None
        logits = _logits(query[mine] * scale, key[seen], None if bias is None else bias[seen], diagonal)
        peak = logits.amax(-1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
        weights = logits.sub_(peak).mul_(LOG2E).exp2_()
        total = weights.sum(-1, keepdim=True)
        out[mine] = (weights @ value[seen]).div_(total.clamp(min=1)).view_as(out[mine])
        lse[mine] = (peak + total.log()).view_as(lse[mine])
    return out.flatten(1, 2), lse.flatten(1, 2)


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
    """Gradients of query, key, value and a bias of shape [B, Hkv, Lk]. Those not `wanted` are left zero."""
    lse = lse.masked_fill(lse == -math.inf, math.inf) * LOG2E  # a row that saw no key weighs nothing
    grad_query, grad_key, grad_value = (torch.zeros_like(x) for x in (query, key, value))
    query, grouped_grad, out, lse, grad_out, grad_lse = (
        x.unflatten(1, (key.shape[1], -1)) for x in (query, grad_query, out, lse, grad_out, grad_lse)
    )
    grad_bias = key.new_zeros(key.shape[:3])
    bias = None if bias is None else (bias * LOG2E).expand(key.shape[:3])
    columns = min(key.shape[2], tile_elements(key.device) // min(query.shape[2] * query.shape[3], 512))
    # The forward pass rounded its logits otherwise. Where the gradients of keys and bias cancel, as for sampled
    # features with logits in the thousands, that gap dominates; so rows that fit a tile are normalised afresh.
    afresh = wanted[1] and wanted[3] and not is_causal and key.shape[2] <= min(columns, _MOST_AFRESH)
    for b, h, rows in _tiles(query, key, columns):
        mine = (b, h, slice(None), rows)
        scaled, grad = query[mine] * (scale * LOG2E), grad_out[mine].contiguous()
        baseline = (torch.linalg.vecdot(grad, out[mine]) - grad_lse[mine]).flatten(2)[..., None]
        grad = grad.flatten(2, 3)
        for part in spans(rows.stop if is_causal else key.shape[2], columns):
            seen = (b, h, part)
            diagonal = rows.start - part.start if is_causal else None
            logits = _logits(scaled, key[seen], None if bias is None else bias[seen], diagonal)
            weights = logits.sub_(lse[mine].flatten(2)[..., None]).exp2_()
            grad_weights = grad @ value[seen].mT
            if afresh:
                weights /= weights.sum(-1, keepdim=True).clamp_(min=torch.finfo(weights.dtype).tiny)
                baseline = (torch.linalg.vecdot(weights, grad_weights) - grad_lse[mine].flatten(2))[..., None]
            grad_value[seen].add_(weights.mT @ grad)
            grad_logits = weights.mul_(grad_weights.sub_(baseline))
            if wanted[0]:
                grouped_grad[mine].add_((grad_logits @ key[seen]).view(scaled.shape), alpha=scale)
            if wanted[1]:
                grad_key[seen].add_(grad_logits.mT @ scaled.flatten(2, 3), alpha=1 / LOG2E)
            if wanted[3]:
                grad_bias[seen].add_(grad_logits.sum(2))
    return [grad_query, grad_key, grad_value, grad_bias]
