"""The route by tiles from dense matrices, for one unpadded head, with no fallback."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.approx.kmeans import metric_root, spread
from kattn.backends.tiles import PAIR, TILE
from kattn.methods.refined import tuning as t
from kattn.methods.refined.reference import Scored, cluster, threshold, tree
from kattn.methods.refined.tiles.causal import Schedule, probe_places


def _some(length: int, count: int) -> Tensor:
    return spread(torch.tensor([[length]]), count)[0]


def _attend(query: Tensor, rows: Tensor, head: Any, index: Any, level: Any) -> Tensor:
    """A tile's queries all get the tiles of keys that any of them chose, or if causal, any earlier one."""
    x, is_causal = Scored(query, rows, head, index, t.TILE_SCOUTS), head[2]
    votes = (x.scores > level) & ~x.is_strange
    if not is_causal:
        is_near = (x.unscouted > level - math.log(t.QUORUM_RATIO)) & ~x.is_strange
        votes |= torch.cat([(tile.sum(0) >= t.QUORUM).expand_as(tile) for tile in is_near.split(TILE)])
    votes = torch.cat([pair.any(1, keepdim=True).expand_as(pair) for pair in votes.split(PAIR, 1)], 1)
    chosen = [tile.cumsum(0) > 0 if is_causal else tile.any(0).expand_as(tile) for tile in votes.split(TILE)]
    return x.attend(torch.cat(chosen) | x.is_strange)


def _errors(query: Tensor, tile: Tensor, place: int, head: Any, index: Any, exact: Tensor, top: Tensor) -> Tensor:
    """A probe's squared error on a ladder of thresholds down from `top`."""
    outs = [_attend(query, tile, head, index, (top / t.RUNG**n).log())[place] for n in range(t.RUNGS)]
    return (torch.stack(outs) - exact[tile[place]]).square().sum(1)


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    """Self-attention."""
    query, tokens, head = query / math.sqrt(query.shape[1]), torch.arange(len(key)), (key, value, is_causal)
    exact = (query @ key.T).masked_fill((tokens > tokens[:, None]) & is_causal, -math.inf).softmax(1) @ value
    ceiling, sizes = (t.TILE_CAUSAL_CEILING if is_causal else t.TILE_CEILING) * method.tolerance, exact.square().sum(1)
    index: Any
    if not is_causal:
        index = cluster(query[_some(len(query), t.SHAPERS)], key, value, tokens, _some, TILE, t.TILE_MARGIN)
        landmarks = torch.stack([x[1] for x in index[0]])
        tiles = tree(query @ metric_root(landmarks[_some(len(landmarks), t.TOKENS)]), tokens, TILE, TILE)
        order, places = torch.cat(tiles), _some(len(query), t.PROBES)
        size = sizes[order[places]].mean()
        found = [_errors(query, tiles[n // TILE], n % TILE, head, index, exact, size.sqrt() * ceiling) for n in places]
        level = threshold(torch.cat([size[None], torch.stack(found).mean(0)]), ceiling, method.tolerance)
        return _attend(query, order, head, index, level)[order.argsort()]

    (chunk, overlap, _), places = Schedule.of(method.chunk, 1), probe_places(len(key), key.device)
    outs, errors = [exact[: chunk + overlap]], exact.new_zeros(len(places), t.RUNGS)
    clusters: list[Any] = []
    for edge in range(chunk + overlap, len(key), chunk):
        weights = (torch.arange(int((places < edge).sum())).to(exact) / t.PROBE_MEMORY).softmax(0)
        trial = weights @ torch.cat([sizes[places, None], errors], 1)[: len(weights)].detach()
        shapers = query[edge - chunk + _some(chunk, t.CAUSAL_SHAPERS)]
        more, unusual = cluster(shapers, key, value, tokens[edge - overlap - chunk : edge - overlap], _some, TILE)
        clusters, rows = clusters + more, tokens[edge : edge + chunk]
        outs.append(_attend(query, rows, head, (clusters, unusual), threshold(trial, ceiling, method.tolerance)))
        for n in ((places >= edge) & (places < edge + chunk)).nonzero()[:, 0]:
            tile = tokens[places[n] // TILE * TILE : places[n] + 1]
            errors[n] = _errors(query, tile, -1, head, (clusters, unusual), exact, trial[0].sqrt() * ceiling)
    return torch.cat(outs)
