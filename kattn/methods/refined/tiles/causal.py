"""Causal rows: queries keep their order, and all chunks are clustered at once, each for earlier queries.

Keys from before the call need no state. The call's first queries are exact, and those keys are clustered for them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kattn.approx.kmeans import spread
from kattn.backends.index import CLUSTER
from kattn.backends.tiles import TILE
from kattn.methods.base import Call
from kattn.methods.refined import tuning
from kattn.methods.refined.tiles.keys import Keys, clustered, compact, count_of, joined
from kattn.methods.refined.tiles.queries import Layout, Queries, scout, unusual
from kattn.ops.masks import real_first, take_tokens, true_mask
from kattn.runtime import inverse_order, widen


class Schedule(NamedTuple):
    """In tokens from the call's first query, and all in whole tiles."""

    chunk: int
    overlap: int  # a chunk is clustered this long after its end
    lead: int  # and the keys from before the call, here

    @classmethod
    def of(cls, chunk: int, group: int) -> "Schedule":
        chunk, overlap, lead = (
            math.ceil(x / TILE) * TILE for x in (chunk, chunk / tuning.OVERLAP, tuning.CAUSAL_SHAPERS / group)
        )
        return cls(chunk, overlap, min(lead, chunk))

    def first_routed(self, has_past: bool) -> int:
        return self.lead if has_past else self.chunk + self.overlap


def probe_places(length: int, device: torch.device) -> Tensor:
    """Ever farther apart, so that all of them together cost little more than a few queries do at the end."""
    count = math.ceil(math.log1p(length / tuning.PROBE_SPAN) / math.log(tuning.PROBE_GROWTH))
    growth = torch.arange(count, dtype=torch.float64, device=device) * math.log(tuning.PROBE_GROWTH)
    return (growth.expm1() * tuning.PROBE_SPAN).long().clamp(max=length - 1)


def layout(call: Call, chunk: int, first_exact: int, most_exact: int) -> Layout:
    """A row's `first_exact` tokens are exact, and so is all of a row with up to `most_exact`."""
    (batch, heads, total, _), (real, wanted, _) = call.key.shape, call.padding
    group, count, device = call.query.shape[1] // heads, call.query.shape[2], call.key.device
    plan, past = Schedule.of(chunk, group), total - count
    earlier, own = (None, None) if real is None else (real[:, :past], real[:, past:])
    query = call.query if wanted is None or wanted is real else torch.where(wanted[:, None, :, None], call.query, 0)
    query = compact(query, own).unflatten(1, (heads, group)).flatten(0, 1)  # [N, G, L, D]
    before, length = count_of(earlier, call.key[:, :, :past], heads), query.shape[2]
    keys = _keys(call, query, plan, before)
    start, chunks = keys.key.shape[1] - length, keys.gauges.shape[1] - bool(past)  # where its own keys start

    def tiled(x: Tensor) -> Tensor:
        """From [N, G, L, ...]. A stretch of positions has a tile for each head."""
        return x.unflatten(2, (-1, TILE)).transpose(1, 2).flatten(1, 2)

    def by_query(x: Tensor) -> Tensor:
        """From [B, Lq]."""
        x = compact(x[:, None, :, None], own)[..., 0].repeat_interleave(heads, 0)
        return tiled(x.expand(-1, group, -1))

    def restore(out: Tensor) -> Tensor:
        out = out.unflatten(1, (-1, group)).transpose(1, 2).reshape(batch, heads * group, length, -1)[:, :, :count]
        return out if own is None else take_tokens(out, inverse_order(real_first(own)))

    tiles, has_key = tiled(query), true_mask(own, call.query)
    seen, is_real, is_wanted = (by_query(x) for x in (has_key.cumsum(1), has_key, true_mask(wanted, call.query)))
    stage = ((torch.arange(tiles.shape[1], device=device) // group * TILE - plan.overlap) // plan.chunk).clamp(
        0, chunks
    )
    blocks = torch.where(before > 0, 0, min(start, keys.labels.shape[1] - CLUSTER) // CLUSTER)[..., None]
    scouts = scout(tiles.flatten(1, 2)[:, None], keys, blocks, call.scale)
    has_far = ((before > 0) | (stage > 0))[..., None]
    is_early = ((before > 0)[..., None] & (seen <= plan.lead)) | (before[..., None] + seen <= first_exact)
    is_short = (count_of(real, call.key, heads) <= most_exact)[..., None]
    queries = Queries(
        tiles,
        unusual(tiles, keys.gauges[:, stage if past else (stage - 1).clamp(min=0)], call.scale) * has_far,
        **{name: x[:, 0].unflatten(1, (-1, TILE)) for name, x in scouts._asdict().items()},
        is_real=is_real,
        is_wanted=is_wanted,
        is_exact=~is_real | (has_far & (is_early | is_short)),
        stops=start + seen,
        reach=((start + stage * plan.chunk) // TILE).expand(len(tiles), -1),
        stage=stage.expand(len(tiles), -1),
    )

    places = probe_places(length, device)
    numbers = torch.arange(len(places), device=device)
    edges = torch.arange(chunks + 1, device=device) * plan.chunk + plan.overlap
    is_before = places < torch.where(edges == plan.overlap, plan.lead, edges)[:, None]
    weights = (numbers.to(keys.terms) / tuning.PROBE_MEMORY).masked_fill(~is_before, -math.inf).softmax(1)
    probes = (places // TILE * group + numbers % group) * TILE + places % TILE
    return Layout(keys, queries, probes.expand(len(tiles), -1), weights, restore)


def _keys(call: Call, query: Tensor, plan: Schedule, before: Tensor) -> Keys:
    """Those from before the call, of which `before` [N, 1] are real; and then its own."""
    (_, group, length, _), real = query.shape, call.padding.keys
    past = call.key.shape[2] - call.query.shape[2]
    old, new = (
        [compact(x[:, :, part], None if real is None else real[:, part]).flatten(0, 1) for x in (call.key, call.value)]
        for part in (slice(past), slice(past, None))
    )

    def shapers(starts: Tensor, span: int) -> Tensor:
        places = starts[:, None] + spread(starts.new_full((1, 1), span), -(-tuning.CAUSAL_SHAPERS // group))
        return widen(query[:, :, places]).transpose(1, 2).flatten(2, 3) * call.scale

    parts = []
    if past:
        parts.append(clustered(shapers(before.new_zeros(1), plan.lead), old[0][:, None], old[1][:, None], before))
    if (chunks := (length - 1 - plan.overlap) // plan.chunk) > 0:
        starts = torch.arange(chunks, device=query.device) * plan.chunk + plan.overlap
        key, value = (x[:, : chunks * plan.chunk].unflatten(1, (chunks, -1)) for x in new)
        parts.append(clustered(shapers(starts, plan.chunk), key, value))
    key, value = (torch.cat(pair, 1) for pair in zip(old, new)) if past else new
    slots = torch.arange(key.shape[1], device=query.device)
    return joined(key, value, (slots < before) | (slots >= old[0].shape[1]), parts)  # no query reaches later padding
