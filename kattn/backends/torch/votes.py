"""`vote`, with every score written out for a few tiles at a time."""

import math

import torch
from torch import Tensor

from kattn.backends.tiles import PAIR, TILE, Quorum, Voters
from kattn.backends.torch.clusters import scored
from kattn.runtime import spans, tile_elements, widen


def vote(
    voters: Voters,
    landmarks: Tensor,
    terms: Tensor,
    reach: Tensor,
    thresholds: Tensor,
    quorum: Quorum | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    heads, count, _ = landmarks.shape
    owners, parts = torch.arange(count, device=landmarks.device) // PAIR, []
    rows = torch.arange(TILE, dtype=torch.int8, device=landmarks.device)[:, None]
    for tiles in spans(reach.shape[1], max(tile_elements(landmarks.device) // (heads * TILE * count), 1)):
        query, unusual, near, floor = (x[:, tiles].flatten(1, 2) for x in voters)
        logits = (widen(query) * scale) @ widen(landmarks).mT + terms[:, :1]
        logits.view(heads, -1, TILE, count).masked_fill_(owners >= reach[:, tiles, None, None], -math.inf)
        weight = torch.logaddexp(near, logits.logsumexp(2)).maximum(floor)
        scores = (scored(logits, unusual[..., None], terms[:, 1:]) - weight[..., None]).unflatten(1, (-1, 1, TILE))
        levels = thresholds[:, tiles, :, None, None]
        first = torch.where(scores > levels, rows, TILE).amin(3)
        if quorum is not None:
            first.masked_fill_((scores > levels - quorum.gap).sum(3) >= quorum.votes, 0)
        parts.append((first.unflatten(3, (-1, PAIR)).amin(4), weight.view(heads, -1, TILE)))
    first, weight = (torch.cat(column, 1) for column in zip(*parts))
    return first, weight
