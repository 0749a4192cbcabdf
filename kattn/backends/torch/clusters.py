"""`cluster`, and attention to an index, with gradients."""

import functools
import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends import index
from kattn.backends.index import CLUSTER, SCOUTED, UNLIMITED, Index, Metric, Routing, Summary
from kattn.backends.torch.tree import tree_order
from kattn.runtime import add_rows, group_rows, recomputed, spans, tile_elements, widen

_HEIGHT = 16  # queries that meet a cluster in one tile
_MOST_PIECES = 32


class Table(index.Table):
    """A list of pieces, so that a backward pass keeps each once, however many calls have read it."""

    kernels, price, unclustered = __name__, 4.0, 3072

    def __init__(self, key: Tensor, value: Tensor, centres: object = None) -> None:
        self.sizes, self.length = [key.shape[2], value.shape[2], 1], 0
        self.pieces = [widen(key.new_empty(len(key), 0, sum(self.sizes)))]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def append(self, key: Tensor, value: Tensor, bias: Tensor | None = None, order: Tensor | None = None) -> None:
        piece = widen(torch.cat([key, value, torch.zeros_like(key[..., :1]) if bias is None else bias[..., None]], 2))
        self.pieces.append(piece if order is None else group_rows(piece, order))
        self.length += key.shape[1]
        if len(self.pieces) > _MOST_PIECES and not any(piece.requires_grad for piece in self.pieces):
            self.truncate(self.length)

    def read(self) -> tuple[Tensor, Tensor]:
        key, value, _ = torch.cat(self.pieces, 1).split(self.sizes, 2)
        return key, value

    def empty(self, room: int = 0, *, centred: bool = True) -> Self:
        return type(self)(*self.pieces[0].split(self.sizes, 2)[:2])

    def copy(self, room: int = 0) -> Self:
        other = self.empty()
        other.pieces, other.length = list(self.pieces), self.length
        return other

    def truncate(self, length: int) -> None:
        self.pieces, self.length = [torch.cat(self.pieces, 1)[:, :length]], length


def _blocks(x: Tensor, fill: float = 0.0) -> Tensor:
    spare = -x.shape[1] % CLUSTER
    return (F.pad(x, (0, 0, 0, spare), value=fill) if spare else x).unflatten(1, (-1, CLUSTER))


def cluster(key: Tensor, value: Tensor, metric: Metric) -> tuple[Tensor, Summary]:
    order = tree_order(as_points(key, value, metric), None, CLUSTER, CLUSTER)
    return order, summarise(key, value, metric, order)


@torch.no_grad()
def as_points(key: Tensor, value: Tensor, metric: Metric) -> Tensor:
    return torch.cat([widen(key) @ metric.root, widen(value) * metric.value_weight[:, None, None]], 2)


def summarise(key: Tensor, value: Tensor, metric: Metric, order: Tensor, counts: Tensor | None = None) -> Summary:
    """Of the first `counts` [N, 1] tokens in `order`. A cluster with none of them has a bias of minus infinity."""
    length = key.shape[1]
    key, value = (_blocks(widen(group_rows(x, order))) for x in (key, value))
    slots = torch.arange(key.shape[1] * CLUSTER, device=key.device).view(1, -1, CLUSTER)
    real = slots < (length if counts is None else counts[..., None])
    sizes = real.sum(2).clamp(min=1)
    logits = (key.flatten(1, 2) @ metric.mean[..., None]).view(key.shape[:3])
    logits = logits.masked_fill(~real & real[..., :1], -math.inf)
    weights = logits.softmax(2)
    keys, values = ((weights[:, :, None] @ x)[:, :, 0] for x in (key, value))
    offsets = (key - keys[:, :, None]).flatten(1, 2) @ metric.root
    variances = torch.linalg.vecdot(offsets, offsets).view_as(logits) * real
    bias = (logits.logsumexp(2) - (keys @ metric.mean[..., None])[..., 0]).masked_fill(~real[..., 0], -math.inf)
    with torch.no_grad():
        distances = (value - metric.value_mean[:, None, None]).norm(dim=3).square() * real
        figures = variances.sum(2) / sizes, variances.amax(2), distances.sum(2) / sizes
    return Summary(keys, values, bias, (variances * weights).sum(2), *figures)


def scored(logits: Tensor, unusual: Tensor, risk: Tensor) -> Tensor:
    """The landmarks' logits [N, Lq, C] with their risk, for queries as unusual as [N, Lq, 1]."""
    return logits + unusual ** torch.arange(3, device=logits.device) @ risk


def attend_far(query: Tensor, near_lse: Tensor, far: Index, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """For scaled queries [N, Lq, D]: the output, its log-sum-exp, and how many clusters each saw exactly.

    A backward pass works the routes out again, since all of them together are quadratic in the length.
    """
    tables: Any = (far.gauge, far.landmarks, far.members)
    pieces, widths, count = [piece for table in tables for piece in table.pieces], tables[0].sizes, far.landmarks.length
    lengths = [table.length for table in tables]
    risk, strange, labels, (thresholds, most, places) = far.risk, far.strange, far.labels.long(), routing
    scouts, _, sizes = torch.cat(getattr(far.scouts, "pieces"), 1).split(widths, 2)  # noqa: B009
    homes = (torch.full_like(near_lse[0], -UNLIMITED, dtype=torch.long) if places is None else places // CLUSTER)[None]

    def run(heads: slice, query: Tensor, near_lse: Tensor, thresholds: Tensor, homes: Tensor, *pieces: Tensor) -> Any:
        joined = torch.cat([piece[heads] for piece in pieces], 1).split(lengths, 1)
        (directions, _, offsets), (keys, values, bias), members = (table.split(widths, 2) for table in joined)
        logits = query @ keys.mT + bias.mT
        with torch.no_grad():
            unusual = (query @ directions.mT + offsets.mT).norm(dim=2, keepdim=True)
            scores = scored(logits, unusual, risk[heads])
            seen, found = _scouted(query, scouts[heads], homes[0])
            scores.scatter_reduce_(2, labels[heads, None, seen].expand_as(found), found + sizes[heads, seen].mT, "amax")
            scores -= torch.logaddexp(near_lse, logits.logsumexp(2)).maximum(found.amax(2))[..., None]
            chosen = (scores > thresholds[..., None]) | (unusual > strange)
            if most < keys.shape[1]:
                chosen &= torch.zeros_like(chosen).scatter_(2, scores.topk(most).indices, True)
        logits = logits.masked_fill(chosen, -math.inf)
        return *_with_members(query, logits, values, chosen, *members), chosen.sum(2)

    pairs, rows = tile_elements(query.device) // 4, []
    for heads in spans(len(query), max(pairs // (query.shape[1] * count), 1)):
        blocks = zip(
            *(x.split(max(pairs // count, 256), 1) for x in (query[heads], near_lse[heads], thresholds[heads], homes))
        )
        parts = [recomputed(functools.partial(run, heads), *block, *pieces) for block in blocks]
        rows.append([torch.cat(column, 1) for column in zip(*parts)])
    out, lse, counts = (torch.cat(column) for column in zip(*rows))
    return out, lse, counts


def _scouted(query: Tensor, scouts: Tensor, homes: Tensor) -> tuple[Tensor, Tensor]:
    """The scouts that any of the queries looks at, and each query's logits for them."""
    blocks = torch.arange(scouts.shape[1], device=query.device) // CLUSTER
    is_end = (blocks == 0) | (blocks == blocks[-1])
    seen = (is_end | ((blocks >= homes.min() - SCOUTED) & (blocks <= homes.max() + SCOUTED))).nonzero()[:, 0]
    looks = is_end[seen] | ((blocks[seen] - homes[:, None]).abs() <= SCOUTED)
    return seen, (query @ scouts[:, seen].mT).masked_fill_(~looks, -math.inf)


def _with_members(
    query: Tensor, logits: Tensor, landmark_values: Tensor, chosen: Tensor, key: Tensor, value: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Softmax over the landmarks' `logits` and the keys of the `chosen` clusters, which are laid out as tiles."""
    (heads, length, count), device = chosen.shape, query.device
    clusters, tokens = chosen.mT.flatten(0, 1).nonzero().T
    sizes = chosen.sum(1).flatten()
    tiles = (sizes + _HEIGHT - 1) // _HEIGHT
    owners = torch.repeat_interleave(tiles)
    gaps = ((tiles.cumsum(0) - tiles) * _HEIGHT - sizes.cumsum(0) + sizes)[clusters]
    rows = torch.full((len(owners) * _HEIGHT,), heads * length, device=device)  # a spare row fills the tiles
    rows[gaps + torch.arange(len(gaps), device=device)] = clusters // count * length + tokens

    def spare(x: Tensor, fill: float = 0.0) -> Tensor:
        return F.pad(x.flatten(0, 1), (0, 0, 0, 1), value=fill)

    key, value, bias = (
        _blocks(x, fill).flatten(0, 1).index_select(0, owners) for x, fill in ((key, 0), (value, 0), (bias, -math.inf))
    )
    queries = spare(query).index_select(0, rows).view(len(owners), _HEIGHT, query.shape[2])
    own, logits = torch.baddbmm(bias.mT, queries, key.mT).flatten(0, 1), spare(logits)
    peak = logits.detach().amax(1).scatter_reduce_(0, rows, own.detach().amax(1), "amax")[:, None]
    own, weights = (own - peak[rows]).exp(), (logits - peak).exp()
    totals = add_rows(weights.sum(1), rows, own.sum(1))[:-1].view(heads, length)
    sums = spare(weights[:-1].view(heads, length, count) @ landmark_values)
    sums = add_rows(sums, rows, (own.view(-1, _HEIGHT, CLUSTER) @ value).flatten(0, 1))[:-1].view(heads, length, -1)
    return sums / totals[..., None], peak[:-1].view(heads, length) + totals.log()
