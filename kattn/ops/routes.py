"""Choose the clusters that each query attends to exactly, from scores given as a product."""

from typing import NamedTuple

import torch
from torch import Tensor

from kattn.backends.torch.onednn import linear
from kattn.runtime import spans, tile_elements

_BISECTIONS = 10  # for a budget, as sorting the scores would take longer than the attention


class Scores(NamedTuple):
    """rows columnsᵀ + offsets, for each of N heads, C clusters and Lq queries."""

    rows: Tensor  # [N, C, W]
    columns: Tensor  # [N, Lq, W]
    offsets: Tensor  # [N, Lq]


class Pairs(NamedTuple):
    queries: Tensor  # [pairs]: indices into N · Lq, cluster after cluster
    counts: Tensor  # [N, C]: the pairs of each cluster


Routes = Pairs | Tensor
"""For Triton, a bit for each pair, [N, C / 32, Lq]: unlike a list, its size is known without waiting for the device."""


def choose(
    scores: Scores, prices: Tensor, sizes: Tensor, budget: int | None, limit: float, triton: bool
) -> tuple[Routes, Tensor, Tensor]:
    """Each query's clusters of positive score, or the best of them whose `sizes` [N, C] fit in `budget`.

    A query whose `prices` [N, C] add up to more than `limit` gets none.

    Returns:
        The routes; and for each query [N, Lq] whether it is over the limit, and the sum of its sizes.
    """
    charges = torch.stack([prices, sizes.to(prices.dtype)], 1)
    if triton:
        from kattn.backends.triton.routes import choose_bits

        return choose_bits(*scores, charges, budget, limit, _BISECTIONS)
    length = scores.columns.shape[1]
    queries, counts, dear, refined = [], [], [], []
    for heads in spans(len(sizes), max(tile_elements(sizes.device) // (length * sizes.shape[1]), 1)):
        dense = linear(*(x[heads] for x in scores))
        if budget is not None:
            dense -= _budget_cut(dense, charges[heads, 1:], budget)
        chosen = dense.gt_(0)
        cost, keys = (charges[heads] @ chosen).unbind(1)
        dear.append(cost > limit)
        if limit < torch.inf and dear[-1].any():
            chosen *= ~dear[-1][:, None]
        if len(chosen) == 1:  # nonzero slows with every dimension
            queries.append(chosen[0].nonzero()[:, 1] + heads.start * length)
        else:
            head, _, position = chosen.nonzero().unbind(1)
            queries.append(position + (head + heads.start) * length)
        counts.append(chosen.sum(2).long())
        refined.append(keys)
    return Pairs(torch.cat(queries), torch.cat(counts)), torch.cat(dear), torch.cat(refined)


def _budget_cut(scores: Tensor, sizes: Tensor, budget: int) -> Tensor:
    """[N, 1, Lq]: how far to raise each query's threshold for its clusters to hold at most `budget` keys."""
    chosen = torch.empty_like(scores)
    low = torch.zeros_like(scores[:, :1])
    high = torch.where(sizes @ torch.gt(scores, low, out=chosen) > budget, scores.amax(1, keepdim=True), low)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        over = sizes @ torch.gt(scores, middle, out=chosen) > budget
        low, high = torch.where(over, middle, low), torch.where(over, high, middle)
    return high
