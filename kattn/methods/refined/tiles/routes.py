"""Which tiles of keys are exact: one query's vote is enough, so that no lookup is outvoted."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends.tiles import PAIR, TILE, Quorum, Voters
from kattn.methods.refined import tuning
from kattn.methods.refined.probes import Trial, ladder
from kattn.methods.refined.tiles.keys import Keys, real_tiles
from kattn.methods.refined.tiles.queries import Layout, Queries
from kattn.ops.attend import Partial
from kattn.ops.sparse import vote
from kattn.runtime import group_rows, widen


def is_strange(queries: Queries) -> Tensor:
    """Those that would make their whole tile exact, and so go by themselves."""
    return ~(queries.unusual <= tuning.STRANGE)  # NaN too


def in_reach(reach: Tensor, keys: Keys) -> Tensor:
    """[N, T, tiles of members]"""
    return (torch.arange(keys.tiles, device=reach.device) < reach[..., None]) & real_tiles(keys)[0][:, None]


@torch.no_grad()
def firsts(queries: Queries, near: Tensor, keys: Keys, thresholds: Tensor, scale: float, is_causal: bool) -> Tensor:
    """[N, T, R, tiles of members], for `thresholds` [N, T, R]: from which of a tile's queries on they are exact.

    That is TILE for none. A causal query gains from the votes before it, and never from those after.
    """
    floor = queries.best.masked_fill(is_strange(queries) | ~queries.is_real, math.inf)
    voters = Voters(queries.query, queries.unusual, near, floor)
    quorum = None if is_causal else Quorum(tuning.QUORUM, math.log(tuning.QUORUM_RATIO))
    first, weight = vote(voters, keys.landmarks[0], keys.terms, queries.reach, thresholds, quorum, scale=scale)
    is_above = (queries.scores - weight[..., None])[:, :, None] > thresholds[..., None, None]
    rows = torch.where(is_above, torch.arange(TILE, dtype=torch.int8, device=near.device)[:, None], TILE).flatten(3)
    first = first.scatter_reduce_(3, queries.tiles.flatten(2)[:, :, None].expand_as(rows), rows, "amin")
    first = first[..., : keys.tiles]
    return first if is_causal else first // TILE * TILE


@torch.no_grad()
def thresholds(layout: Layout, near: Partial, tolerance: float, price: float, scale: float, is_causal: bool) -> Tensor:
    """[N, T]. Each probe is tried with the votes of its own tile."""
    keys, places, weights = layout.keys, layout.probes, layout.weights
    tiles, ceiling = places // TILE, (tuning.TILE_CAUSAL_CEILING if is_causal else tuning.TILE_CEILING) * tolerance
    voters = Queries(*(group_rows(x, tiles) for x in layout.queries))
    query, near_out, near_lse, is_exact = (
        group_rows(x.flatten(1, 2), places) for x in (layout.queries.query, *near, is_strange(layout.queries))
    )
    visible = in_reach(voters.reach, keys)
    exact, coarse, nearby = _sums(widen(query).nan_to_num(0, 0, 0) * scale, (near_out, near_lse), keys, visible)

    def output(chosen: Tensor) -> Tensor:
        sums = chosen.to(exact) @ exact + (~chosen).to(exact) @ coarse + nearby[:, :, None]
        return sums[..., :-1] / sums[..., -1:].clamp(min=1e-30)

    def mean(x: Tensor) -> Tensor:
        return weights @ x.nan_to_num(0, 0, 0)  # a later probe has no weight, and must leave no trace

    truth = output(visible[:, :, None])
    squares = mean(truth.square().sum(3))
    rungs = ladder(group_rows(squares, voters.stage), ceiling)
    first = firsts(voters, group_rows(near[1], tiles), keys, rungs, scale, is_causal)
    chosen = ((first <= (places % TILE)[..., None, None]) | is_exact[..., None, None]) & visible[:, :, None]
    errors = mean((output(chosen) - truth).square().sum(3))
    shares = mean(((first < TILE) & visible[:, :, None]).sum(3).to(errors) / visible.sum(2, keepdim=True))
    found = Trial(ceiling, *(x.flatten(0, 1) for x in (squares, errors, shares))).thresholds(tolerance, price)
    return found.view(len(places), -1).gather(1, layout.queries.stage)


def _sums(query: Tensor, near: Partial, keys: Keys, visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weighted values and then their weight: for each tile of members, for its landmarks, and for the near keys."""
    (key, value), (centres, means) = keys.members, (widen(x[:, : keys.tiles * PAIR]) for x in keys.landmarks)
    logits = (query @ widen(key).mT).masked_fill_(~keys.real[:, None, : key.shape[1]], -math.inf)
    coarse = query @ centres.mT + keys.terms[:, :1, : centres.shape[1]]
    logits, coarse = (
        x.unflatten(2, (keys.tiles, -1)).masked_fill_(~visible[..., None], -math.inf) for x in (logits, coarse)
    )
    peak = logits.amax((2, 3)).maximum(near[1])

    def by_tile(logits: Tensor, value: Tensor) -> Tensor:
        rows = F.pad(widen(value), (0, 1), value=1).unflatten(1, (keys.tiles, -1))
        return (logits.sub_(peak[..., None, None]).exp_().transpose(1, 2) @ rows).transpose(1, 2)

    nearby = F.pad(widen(near[0]), (0, 1), value=1) * (near[1] - peak).exp()[..., None]
    return by_tile(logits, value), by_tile(coarse, means), nearby
