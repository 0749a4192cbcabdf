"""`vote` in one kernel, so that the scores, one for every query and cluster, never reach memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kattn.backends import tiles
from kattn.backends.tiles import Quorum, Voters
from kattn.backends.triton.common import FLOOR, is_hopper, load_flat, on_device, padded, product

_TILE, _PAIR = tl.constexpr(tiles.TILE), tl.constexpr(tiles.PAIR)


@triton.jit
def _logits(
    q: tl.tensor,
    landmarks: tl.tensor,
    terms: tl.tensor,
    columns: tl.tensor,
    valid: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    bias = tl.load(terms + columns, mask=valid, other=-float("inf"))
    return product(q, load_flat(landmarks, columns, valid, D, q.shape[1]).T, None) * scale + bias[None, :]


@triton.jit(do_not_specialize=["count", "clusters"])
def _vote(
    query: tl.tensor,
    unusual: tl.tensor,
    near: tl.tensor,
    floor: tl.tensor,
    landmarks: tl.tensor,
    terms: tl.tensor,
    reach: tl.tensor,
    thresholds: tl.tensor,
    first: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    clusters: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    RUNGS: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUORUM: tl.constexpr,
    GAP: tl.constexpr,
) -> None:
    tile, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, _TILE)
    rows, stop = tile * _TILE + offsets, tl.load(reach + tile).to(tl.int32) * _PAIR
    landmarks += tile // count * clusters * D
    terms += tile // count * clusters * 4
    q = load_flat(query, rows, offsets < _TILE, D, DP)
    level = tl.maximum(tl.load(near + rows), FLOOR)
    total = tl.full([_TILE], 1.0, tl.float32)
    for start in range(0, stop, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        logits = _logits(q, landmarks, terms, columns, columns < stop, scale, D)
        risen = tl.maximum(level, tl.max(logits, 1))
        total, level = total * tl.exp(level - risen) + tl.sum(tl.exp(logits - risen[:, None]), 1), risen
    weight = tl.maximum(level + tl.log(total), tl.load(floor + rows))
    tl.store(weights + rows, weight)

    u = tl.load(unusual + rows)[:, None]
    for start in range(0, stop, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        valid = columns < stop
        base = tl.load(terms + clusters + columns, mask=valid, other=0.0)[None, :]
        slope = tl.load(terms + 2 * clusters + columns, mask=valid, other=0.0)[None, :]
        bend = tl.load(terms + 3 * clusters + columns, mask=valid, other=0.0)[None, :]
        scores = _logits(q, landmarks, terms, columns, valid, scale, D) + base + u * (slope + u * bend)
        scores -= weight[:, None]
        owners = start // _PAIR + tl.arange(0, COLUMNS // _PAIR)
        for rung in tl.static_range(RUNGS):
            own = tile * RUNGS + rung
            threshold = tl.load(thresholds + own)
            found = tl.min(tl.where(scores > threshold, offsets[:, None], _TILE), 0)
            if QUORUM:
                found = tl.where(tl.sum((scores > threshold - GAP).to(tl.int32), 0) >= QUORUM, 0, found)
            found = tl.min(tl.reshape(found, [COLUMNS // _PAIR, _PAIR]), 1)
            tl.store(first + own * (clusters // _PAIR) + owners, found.to(tl.int8), mask=owners * _PAIR < stop)


def vote(
    voters: Voters,
    landmarks: Tensor,
    terms: Tensor,
    reach: Tensor,
    thresholds: Tensor,
    quorum: Quorum | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    (heads, count, rungs), (_, clusters, dim) = thresholds.shape, landmarks.shape
    first = reach.new_full((heads, count, rungs, clusters // tiles.PAIR), tiles.TILE, dtype=torch.int8)
    weights = voters.near.new_empty(voters.near.shape)
    inputs = (x.contiguous() for x in (*voters, landmarks, terms, reach, thresholds))
    with on_device(landmarks):
        is_wide = padded(dim) * landmarks.element_size() > 256
        sizes = (
            count,
            clusters,
            dim,
            padded(dim),
            rungs,
            16 if is_wide and not is_hopper() else 64,
            *(quorum or (0, 0.0)),
        )
        _vote[(heads * count,)](*inputs, first, weights, scale, *sizes, num_stages=1 if is_wide else 2)
    return first, weights
