"""Exact attention between chosen pairs of a query and a cluster of keys.

The pairs are laid out as dense tiles, each a few queries by the keys of one cluster. A tile also holds the cluster's
landmark with a negative sign, so adding its sums to attention over all landmarks swaps the landmark for the keys.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kattn.ops.attend import Partial, attend_flat
from kattn.ops.routes import Pairs, Routes
from kattn.runtime import CEILING, LOG2E, add_rows, tile_elements

SATURATED = 2 ** (CEILING - 1)
"""A query whose weight reaches this has met a key too far above its shift, and its sums mean nothing."""


class Table(NamedTuple):
    """For each of N heads, cluster after cluster: the landmark, then the members."""

    keys: Tensor  # [N, L + C, D]
    values: Tensor  # [N, L + C, Dv]
    bias: Tensor  # [N, L + C]; zero for a member


def landmark_rows(sizes: Tensor, table: Table) -> Tensor:
    """[N, C]: where each cluster starts in the flattened table."""
    heads = torch.arange(len(sizes), device=sizes.device)[:, None]
    return (sizes + 1).cumsum(1) - (sizes + 1) + heads * table.bias.shape[1]


def routed_sums(
    query: Tensor, table: Table, sizes: Tensor, shift: Tensor, routes: Routes, *, half: bool
) -> tuple[Tensor, Tensor]:
    """Σ w v [N, Lq, Dv] and Σ w [N, Lq], with w = exp(q·k + bias - shift), over routed keys less their landmarks.

    `sizes` [N, C] counts each cluster's members; the table may hold further clusters. `shift` [N, Lq] is a constant.
    `half` says that the tokens came in half precision. The backward pass recomputes the tiles from the routes.
    """
    flat = [x.flatten(0, 1) for x in (query, *table, shift)]
    clusters = landmark_rows(sizes, table).flatten(), sizes.flatten()
    if isinstance(routes, Pairs):
        sums, totals = _Routed.apply(*flat, routes.queries.int(), routes.counts.flatten(), *clusters)
    else:
        from kattn.backends.triton.routed import Routed

        sums, totals = Routed.apply(half, *flat, routes, *clusters)
    return sums.unflatten(0, shift.shape), totals.view_as(shift)


def exact_where(needed: Tensor, query: Tensor, key: Tensor, value: Tensor, result: Partial, triton: bool) -> Partial:
    """`result`, which may be overwritten, with exact attention for the few `needed` [N, Lq] of its queries."""
    out, lse = result
    if triton:
        from kattn.backends.triton.attend import Some

        exact = Some.apply(query[None], key[None], value[None], needed)
        return torch.where(needed[..., None], exact[0][0], out), torch.where(needed, exact[1][0], lse)
    for n in needed.any(1).nonzero()[:, 0].tolist():
        rows = needed[n].nonzero()[:, 0]
        exact = attend_flat(query[n, None, rows], key[n, None], value[n, None])
        out[n, rows], lse[n, rows] = exact[0][0], exact[1][0]
    return out, lse


class _Tiles(NamedTuple):
    rows: Tensor  # [t · T]: indices of the queries
    columns: Tensor  # [t · S]: indices into the table
    queries: Tensor  # [t, T, D]
    keys: Tensor  # [t, S, D]
    values: Tensor  # [t, S, Dv]
    weights: Tensor  # [t, S, T]
    spare: Tensor  # [t, T, Dv], for the caller


def _tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    shift: Tensor,
    routed: Tensor,
    counts: Tensor,
    firsts: Tensor,
    sizes: Tensor,
) -> Iterator[_Tiles]:
    """Batches of tiles. Each overwrites the last, so that they stay in the cache."""
    device, dim, value_dim = query.device, key.shape[1], value.shape[1]
    used = counts.nonzero()[:, 0]
    if len(used) == 0:
        return
    height = 64 if len(routed) >= 200 * len(used) else 32
    # Largest clusters first, so that tiles of nearly equal width share a batch.
    used = used[sizes[used].argsort(descending=True, stable=True)]
    per_cluster = (counts[used] + height - 1) // height
    owner = torch.repeat_interleave(per_cluster)
    clusters = used[owner]
    done = (torch.arange(len(owner), device=device) - (per_cluster.cumsum(0) - per_cluster)[owner]) * height
    last = counts.cumsum(0)[clusters, None] - 1
    pairs = last + 1 - (counts[clusters] - done)[:, None] + torch.arange(height, device=device)
    rows = routed.index_select(0, torch.minimum(pairs, last).flatten()).view_as(pairs).long()
    shifts = (shift * LOG2E).index_select(0, rows.flatten()).view_as(pairs).masked_fill_(pairs > last, math.inf)
    starts, ends = firsts[clusters, None], (firsts + sizes)[clusters, None]
    widths, mark_bias = (sizes[clusters] + 1).tolist(), bias[starts] * LOG2E

    def footprint(width: int) -> int:
        return (height + width) * (dim + value_dim) + height * width

    scratch = query.new_empty(
        min(max(4 * tile_elements(device), footprint(widths[0])), len(widths) * footprint(widths[0]))
    )
    slots = torch.arange(widths[0], device=device)
    start = 0
    while start < len(widths):
        width = widths[start]
        count = min(len(scratch) // footprint(width), len(widths) - start)
        batch, start = slice(start, start + count), start + count
        shapes = [(height, dim), (width, dim), (width, value_dim), (width, height), (height, value_dim)]
        parts = scratch[: count * footprint(width)].split([count * a * b for a, b in shapes])
        queries, keys, values, weights, spare = (part.view(count, *shape) for part, shape in zip(parts, shapes))

        columns = starts[batch] + slots[:width]
        offsets = query.new_zeros(count, width).masked_fill_(columns > ends[batch], -math.inf)
        offsets[:, :1] = mark_bias[batch]
        columns, flat_rows = torch.minimum(columns, ends[batch]).flatten(), rows[batch].flatten()
        torch.index_select(query, 0, flat_rows, out=queries.flatten(0, 1))
        torch.index_select(key, 0, columns, out=keys.flatten(0, 1))
        torch.index_select(value, 0, columns, out=values.flatten(0, 1))
        torch.sub(offsets[:, :, None], shifts[batch, None], out=weights)
        weights.baddbmm_(keys, queries.mT, alpha=LOG2E).clamp_(max=CEILING).exp2_()[:, 0].neg_()
        yield _Tiles(flat_rows, columns, queries, keys, values, weights, spare)


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        query, _, value = inputs[:3]
        sums, totals = value.new_zeros(len(query), value.shape[1]), value.new_zeros(len(query))
        for tiles in _tiles(*inputs):
            add_rows(totals, tiles.rows, tiles.weights.sum(1).flatten())
            add_rows(sums, tiles.rows, torch.bmm(tiles.weights.mT, tiles.values, out=tiles.spare).flatten(0, 1))
        return sums, totals

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_sums: Tensor, grad_totals: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grad_query, grad_key, grad_value, grad_bias = (x.new_zeros(x.shape) for x in inputs[:4])
        with torch.autocast(grad_sums.device.type, enabled=False):
            for tiles in _tiles(*inputs):
                grad = torch.index_select(grad_sums, 0, tiles.rows, out=tiles.spare.flatten(0, 1)).view_as(tiles.spare)
                grad_logits = (tiles.values @ grad.mT).add_(grad_totals[tiles.rows].view(len(grad), 1, -1))
                grad_logits.mul_(tiles.weights)
                add_rows(grad_query, tiles.rows, (grad_logits.mT @ tiles.keys).flatten(0, 1))
                add_rows(grad_key, tiles.columns, (grad_logits @ tiles.queries).flatten(0, 1))
                add_rows(grad_value, tiles.columns, (tiles.weights @ grad).flatten(0, 1))
                add_rows(grad_bias, tiles.columns, grad_logits.sum(-1).flatten())
        return grad_query, grad_key, grad_value, grad_bias, None, None, None, None, None
