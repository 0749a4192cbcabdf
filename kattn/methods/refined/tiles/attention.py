"""Attention to near keys, chosen tiles and the other tiles' landmarks; and exact attention for the few that need it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends.index import CLUSTER
from kattn.backends.tiles import PAIR, TILE, Pattern
from kattn.methods.base import Call, Usage
from kattn.methods.refined.tiles import routes
from kattn.methods.refined.tiles.keys import Keys, real_tiles, whole_tiles
from kattn.methods.refined.tiles.queries import Layout, Queries
from kattn.ops.attend import Partial, merge
from kattn.ops.sparse import attend_tiles
from kattn.runtime import group_rows, inverse_order, recomputed, spans, wide

_SLAB = 2048  # tiles of queries a head, at a time: the lists have an entry for every pair of tiles


def attend(call: Call, layout: Layout, tolerance: float, price: float) -> Tensor:
    keys, queries, scale, is_causal = layout.keys, layout.queries, call.scale, call.is_causal
    slab = _SLAB * call.query.shape[1] // call.key.shape[1]
    is_lone = (queries.is_exact | routes.is_strange(queries)) & queries.is_wanted
    is_tiled = queries.is_wanted & ~is_lone

    def spanned(query: Tensor, starts: Tensor, stops: Tensor) -> Partial:
        def part(tiles: slice, query: Tensor, key: Tensor, value: Tensor) -> Partial:
            return attend_tiles(query, key, value, _span(keys, starts[:, tiles], stops[:, tiles]), scale=scale)

        return _in_slabs(part, slab, query, keys.key, keys.value)

    if is_causal:
        near = spanned(queries.query, queries.reach, queries.stops * queries.is_real)
    else:
        zero, rows = queries.query.new_zeros((), dtype=wide(keys.key.dtype)), is_lone.shape
        near = zero.expand(*rows, keys.value.shape[2]), (zero - math.inf).expand(rows)
    thresholds = routes.thresholds(layout, near, tolerance, price, scale, is_causal)

    def far(tiles: slice, query: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        own, (key, value, centres, means, bias) = Queries(*(x[:, tiles] for x in queries)), tensors
        first = routes.firsts(own, near[1][:, tiles], keys, thresholds[:, tiles, None], scale, is_causal)[:, :, 0]
        visible = routes.in_reach(own.reach, keys) & is_tiled[:, tiles].any(2, keepdim=True)
        exact = attend_tiles(query, key, value, _chosen(keys, first, visible), scale=scale)
        coarse = attend_tiles(query, centres, means, _others(first, visible), bias, scale=scale)
        return *exact, *coarse, (visible & (first < TILE)).sum(2), (first * visible).amax(2)

    *found, counts, latest = _in_slabs(far, slab, queries.query, *keys.members, *keys.landmarks, keys.terms[:, 0])
    out = merge((found[0], found[1]), (found[2], found[3]), *[near] * is_causal)[0]

    # Moved to the front, they fill few tiles, and the other tiles list no keys.
    order = is_lone.flatten(1).byte().argsort(dim=1, descending=True, stable=True)
    query, stops = (_moved(x, order) for x in (queries.query, queries.stops * is_lone))
    exact = _moved(spanned(query, torch.zeros_like(queries.reach), stops)[0], inverse_order(order))
    if call.extras.usage is not None:
        _count(call.extras.usage, layout, is_lone, counts, latest)
    return layout.restore(torch.where(is_lone[..., None], exact, out))


def _moved(x: Tensor, order: Tensor) -> Tensor:
    return group_rows(x.flatten(1, 2), order).view(x.shape)


def _in_slabs(fn: Callable[..., Any], slab: int, query: Tensor, *others: Tensor) -> Any:
    """Past one slab, a backward pass works the lists out again, as all of them together are quadratic."""
    if query.shape[1] <= slab:
        return fn(slice(None), query, *others)
    slabs = zip(spans(query.shape[1], slab), query.split(slab, 1))
    parts = [recomputed(functools.partial(fn, tiles), own, *others) for tiles, own in slabs]
    return tuple(torch.cat(column, 1) for column in zip(*parts))


def _span(keys: Keys, starts: Tensor, stops: Tensor) -> Pattern:
    """The real keys in their own order, from the tile `starts` [N, T] up to `stops` [N, T, TILE]."""
    tiles = torch.arange(keys.real.shape[1] // TILE, device=stops.device)
    masked = (tiles >= starts[..., None]) & (tiles * TILE < stops.amax(2, keepdim=True)) & keys.real[:, None, ::TILE]
    return Pattern(masked, _is_before, (keys.real, stops.flatten(1).int()))


def _is_before(n: Tensor, i: Tensor, j: Tensor, real: Tensor, stops: Tensor) -> Tensor:
    return real[n, j] & (j < stops[n, i])


def _chosen(keys: Keys, first: Tensor, visible: Tensor) -> Pattern:
    whole = visible & (first == 0) & real_tiles(keys)[1][:, None]
    return Pattern(visible & (first < TILE) & ~whole, _is_chosen, (keys.real, first), whole)


def _is_chosen(n: Tensor, i: Tensor, j: Tensor, real: Tensor, first: Tensor) -> Tensor:
    return real[n, j] & (i % TILE >= first[n, i // TILE, j // TILE])


def _others(first: Tensor, visible: Tensor) -> Pattern:
    """A landmark steps aside where its keys are exact."""
    until = whole_tiles((first * visible).repeat_interleave(PAIR, 2), 2)
    return Pattern(until.unflatten(2, (-1, TILE)).amax(3) > 0, _is_left, (until,))


def _is_left(n: Tensor, i: Tensor, j: Tensor, until: Tensor) -> Tensor:
    return i % TILE < until[n, i // TILE, j]


def _count(usage: Usage, layout: Layout, is_lone: Tensor, chosen: Tensor, latest: Tensor) -> None:
    """The work that was done: a query pays for every tile in its list, and a lone one for all its keys on top.

    A tile has `chosen` tiles of keys, and its queries from the `latest` on see no landmark.
    """
    keys, queries = layout.keys, layout.queries
    upto = F.pad(keys.real.cumsum(1), (1, 0))
    visible = upto.gather(1, queries.stops.flatten(1)).view_as(queries.stops)
    far = upto.gather(1, queries.reach * TILE)[..., None]
    routed = (chosen[..., None] * TILE).minimum(far) + far // CLUSTER * (latest > 0)[..., None]
    is_whole = torch.arange(TILE, device=far.device) >= latest[..., None]
    seen = routed + (visible - far).clamp(min=0) * queries.is_real + visible * is_lone
    figures = (torch.ones_like(visible), is_lone | is_whole, seen, visible)
    counts = torch.stack([(x * queries.is_wanted).sum() for x in figures]).tolist()
    usage.add_counts(*counts)
