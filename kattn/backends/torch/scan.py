"""`scan` over chunks.

Within a chunk, the logarithms of the features are shifted by a level per feature that depends only on the past and
the chunk's first key. A key that rises too far above that level ends the chunk and starts the next, so nothing
overflows, and no bit of an output depends on a later token.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from kattn.runtime import HEADROOM, LOG2E, fake_attention, head_blocks, tile_elements, widen

_FLOOR = -1e30  # the level before any real key


@dataclass
class _Chunk:
    tokens: slice
    kept: int  # how many of them belong to it
    level: Tensor  # [n, 1, F]
    keys: Tensor  # [n, C, F]: features, relative to the level
    values: Tensor  # [n, C, Dv + 1]: the last column is one
    state: Tensor  # [n, F, Dv + 1]: keysᵀ values over all earlier tokens, relative to the level


class _Heads:
    """A block of n key heads with their queries, scanned together."""

    def __init__(self, inputs: tuple[Tensor, ...], block: tuple[slice, slice], scale: float) -> None:
        query, key, value, projections, bias, summary, weight = inputs
        self.block, self.scale = block, scale
        self.query = query.unflatten(1, (key.shape[1], -1))[block]
        self.key, self.value, self.bias = key[block], value[block], bias.expand(key.shape[:3])[block]
        self.projections = projections * (math.sqrt(scale) * LOG2E)
        self.past = F.pad(summary[block].flatten(0, 1), (0, 1), value=1.0)
        self.past_level = weight[block].flatten(0, 1)[:, None] * LOG2E
        self.size, self.is_explicit = _chunk_size(key.device), projections.shape[1] == 0

    def take(self, x: Tensor, tokens: slice) -> Tensor:
        """[b, h, (G,) L, D] to [n, (G ·) C, D]."""
        return widen(x[..., tokens, :]).reshape(len(self.past), -1, x.shape[-1])

    def put(self, x: Tensor, tokens: slice, rows: Tensor) -> None:
        target = x[..., tokens, :]
        target.copy_(rows.view(target.shape))

    def key_logs(self, tokens: slice) -> Tensor:
        key = self.take(self.key, tokens)
        if self.is_explicit:
            return (key + self.bias[..., tokens].flatten(0, 1)[..., None]).mul_(LOG2E)
        offset = torch.add(self.bias[..., tokens].flatten(0, 1), torch.linalg.vecdot(key, key), alpha=-self.scale / 2)
        return (key @ self.projections.T).add_(offset[..., None], alpha=LOG2E)

    def query_logs(self, tokens: slice, level: Tensor) -> Tensor:
        if self.is_explicit:
            return torch.add(level, self.take(self.query, tokens), alpha=LOG2E)
        return (self.take(self.query, tokens) @ self.projections.T).add_(level)

    def values(self, tokens: slice) -> Tensor:
        return F.pad(self.take(self.value, tokens), (0, 1), value=1.0)

    def chunks(self) -> Iterator[_Chunk]:
        """Chunks in order. One that ends early is overlapped by the next, which has the last word."""
        level = self.past_level.clamp(min=_FLOOR)
        state = self.past * (self.past_level > -math.inf).mT
        start, length = 0, self.key.shape[2]
        while start < length:
            tokens = slice(start, min(start + self.size, length))
            logs = self.key_logs(tokens)
            risen = torch.maximum(level + state[:, None, :, -1].log2(), logs[:, :1]).clamp_(min=_FLOOR)
            state.mul_((level - risen).exp2_().mT)
            level = risen
            kept = tokens.stop - start
            overflows = (logs.sub_(level).amax(-1) > HEADROOM).any(0)
            if overflows.any():
                kept = int(overflows.nonzero()[0])
                logs[:, kept:] = -math.inf
            start += kept
            chunk = _Chunk(tokens, kept, level, logs.exp2_(), self.values(tokens), state)
            yield chunk
            state.baddbmm_(chunk.keys.mT, chunk.values)


def _chunk_size(device: torch.device) -> int:
    return 64 if device.type == "cpu" else 1024


def _blocks(inputs: tuple[Tensor, ...], scale: float) -> Iterator[_Heads]:
    query, key, _, projections = inputs[:4]
    size = _chunk_size(key.device)
    per_head = query.shape[1] // key.shape[1] * size * max(len(projections), size)
    for block in head_blocks(key.shape[0], key.shape[1], tile_elements(key.device) // per_head):
        yield _Heads(inputs, block, scale)


def _causal(pairs: Tensor) -> Tensor:
    """Zero, in place, what lies in the future of [n, G · C, C]."""
    pairs.view(-1, pairs.shape[-1], pairs.shape[-1]).tril_()
    return pairs


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    projections: Tensor,
    bias: Tensor,
    summary: Tensor,
    weight: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    out, lse = fake_attention(query, key, value)
    tiny = torch.finfo(lse.dtype).tiny
    outs, lses = (x.unflatten(1, (key.shape[1], -1)) for x in (out, lse[..., None]))
    for heads in _blocks((query, key, value, projections, bias, summary, weight), scale):
        block_out, block_lse = outs[heads.block], lses[heads.block]
        for chunk in heads.chunks():
            logs = heads.query_logs(chunk.tokens, chunk.level)
            peak = logs.amax(-1, keepdim=True)
            queries = logs.sub_(peak).exp2_()
            sums = (queries @ chunk.state).baddbmm_(_causal(queries @ chunk.keys.mT), chunk.values)
            total = sums[..., -1:]
            heads.put(block_out, chunk.tokens, sums[..., :-1] / total.clamp(min=tiny))
            heads.put(block_lse, chunk.tokens, total.log().add_(peak, alpha=1 / LOG2E))
    return out, lse


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    projections: Tensor,
    bias: Tensor,
    summary: Tensor,
    weight: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    learn_projections: bool,
    scale: float,
) -> list[Tensor]:
    inputs = (query, key, value, projections, bias, summary, weight)
    grads = [x.new_empty(x.shape) for x in (query, key, value, projections, summary, weight)]
    grad_query, grad_key, grad_value, grad_projections, grad_summary, grad_weight = grads
    grad_projections.zero_()
    lse = lse.masked_fill(lse == -math.inf, math.inf) * LOG2E
    by_query = [
        x.unflatten(1, (key.shape[1], -1)) for x in (grad_query, out, lse[..., None], grad_out, grad_lse[..., None])
    ]
    with torch.autocast(query.device.type, enabled=False):
        for heads in _blocks(inputs, scale):
            block = heads.block
            grad_past = _block_backward(
                heads,
                [x[block] for x in by_query],
                grad_key[block],
                grad_value[block],
                grad_projections if learn_projections else None,
            )
            grad_summary[block] = rearrange(grad_past[..., :-1], "(b h) f d -> b h f d", b=len(heads.key))
            grad_weight[block] = torch.linalg.vecdot(grad_past, heads.past).view_as(weight[block])
    return grads


def _block_backward(
    heads: _Heads, by_query: list[Tensor], grad_key: Tensor, grad_value: Tensor, grad_projections: Tensor | None
) -> Tensor:
    """One sweep forward for the queries, one back for keys and values. Returns the gradient of the past."""
    grad_query, out, lse, grad_out, grad_lse = by_query
    projections = heads.projections / LOG2E

    def query_side(tokens: slice, level: Tensor) -> tuple[Tensor, Tensor]:
        queries = heads.query_logs(tokens, level).sub_(heads.take(lse, tokens)).exp2_()
        grad = heads.take(grad_out, tokens)
        baseline = torch.linalg.vecdot(grad, heads.take(out, tokens))[..., None]
        return queries, torch.cat([grad, heads.take(grad_lse, tokens) - baseline], -1)

    def through_projections(grad_logs: Tensor, x: Tensor, tokens: slice) -> Tensor:
        if heads.is_explicit:
            return grad_logs
        if grad_projections is not None:
            rows = heads.take(x, tokens).flatten(0, 1)
            grad_projections.addmm_(grad_logs.flatten(0, 1).T, rows, alpha=math.sqrt(heads.scale))
        return grad_logs @ projections

    visited = []
    for chunk in heads.chunks():
        tokens = slice(chunk.tokens.start, chunk.tokens.start + chunk.kept)
        keys, values = chunk.keys[:, : chunk.kept], chunk.values[:, : chunk.kept]
        queries, grad = query_side(tokens, chunk.level)
        grad_logs = (grad @ chunk.state.mT).baddbmm_(_causal(grad @ values.mT), keys).mul_(queries)
        heads.put(grad_query, tokens, through_projections(grad_logs, heads.query, tokens))
        visited.append((tokens, chunk.level))

    later = torch.zeros_like(heads.past)  # queriesᵀ grad over all later tokens
    later_level = visited[-1][1]
    for tokens, level in reversed(visited):
        later.mul_((level - later_level).exp2_().mT)
        later_level = level
        keys, values = heads.key_logs(tokens).sub_(level).exp2_(), heads.values(tokens)
        queries, grad = query_side(tokens, level)
        grad_values = (keys @ later[..., :-1]).baddbmm_(_causal(queries @ keys.mT).mT, grad[..., :-1])
        heads.put(grad_value, tokens, grad_values)
        grad_logs = (values @ later.mT).baddbmm_(_causal(grad @ values.mT).mT, queries).mul_(keys)
        grad_keys = through_projections(grad_logs, heads.key, tokens)
        if not heads.is_explicit:
            grad_keys.addcmul_(heads.take(heads.key, tokens), grad_logs.sum(-1, keepdim=True), value=-heads.scale)
        heads.put(grad_key, tokens, grad_keys)
        later.baddbmm_(queries.mT, grad)
    return later.mul_((heads.past_level - later_level).exp2_().mT)
