"""Queries in tiles, with what each knows before any vote."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kattn.backends.index import CLUSTER
from kattn.backends.tiles import PAIR
from kattn.methods.refined import tuning
from kattn.methods.refined.tiles.keys import Keys
from kattn.runtime import group_rows, widen


class Scouts(NamedTuple):
    """For each query, the keys that matter most among those that it has looked at."""

    best: Tensor  # the largest logit
    scores: Tensor  # [..., K]
    tiles: Tensor  # [..., K]: where they lie among the members


class Queries(NamedTuple):
    """[N, T, TILE, ...], in the order in which they vote."""

    query: Tensor
    unusual: Tensor
    best: Tensor  # these three as in `Scouts`
    scores: Tensor
    tiles: Tensor
    is_real: Tensor  # whether it may shape a route
    is_wanted: Tensor  # whether its output is
    is_exact: Tensor  # whether it must see every key, whatever its tile chooses
    stops: Tensor  # where the keys that it may see end, in their own order
    reach: Tensor  # [N, T]: the tiles of members that it sees; the keys after those are near
    stage: Tensor  # [N, T]: which of its head's thresholds it takes


class Layout(NamedTuple):
    """One call."""

    keys: Keys
    queries: Queries
    probes: Tensor  # [N, P]: flat places among the queries
    weights: Tensor  # [stages, P]: what each probe counts for in each threshold
    restore: Callable[[Tensor], Tensor]  # from the queries' order to the call's


@torch.no_grad()
def unusual(query: Tensor, gauges: Tensor, scale: float) -> Tensor:
    """[N, T, M], for groups of queries [N, T, M, D] with a gauge each."""
    return ((widen(query) * scale) @ gauges[:, :, :-1] + gauges[:, :, -1:]).norm(dim=3)


@torch.no_grad()
def scout(query: Tensor, keys: Keys, blocks: Tensor, scale: float) -> Scouts:
    """Groups of queries [N, T, M, D] look at `blocks` [N, T, S] of `CLUSTER` keys; a negative block is none."""
    query, places = widen(query) * scale, blocks.clamp(min=0)

    def by_block(x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, CLUSTER))

    is_seen, labels = (
        group_rows(by_block(x), places.flatten(1)).unflatten(1, places.shape[1:]) for x in (keys.real, keys.labels)
    )
    is_seen, labels = (is_seen & (blocks >= 0)[..., None]).flatten(2), labels.flatten(2)
    found = torch.cat([query @ widen(group_rows(by_block(keys.key), x)).mT for x in places.unbind(2)], 3)
    best = found.masked_fill_(~is_seen[:, :, None], -math.inf).amax(3)
    sizes = keys.terms[:, 1].gather(1, labels.flatten(1)).view_as(labels) + tuning.SCOUTING
    scores, which = found.add_(sizes[:, :, None]).topk(tuning.TILE_SCOUTS, sorted=False)
    return Scouts(best, scores, torch.take_along_dim(labels[:, :, None] // PAIR, which, 3))
