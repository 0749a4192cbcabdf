"""Each head's threshold, from trying several on a few queries whose exact output is known."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.backends.index import Index, Routing, Table
from kattn.methods.refined import tuning
from kattn.ops.clusters import attend_clusters
from kattn.runtime import wide


@dataclass(frozen=True)
class Trial:
    """Means over the probes, for N heads and a ladder of thresholds down from `ceiling` · the output's size."""

    ceiling: float
    squares: Tensor  # [N, 1]: of the exact output
    errors: Tensor  # [N, rungs]: squared
    shares: Tensor  # [N, rungs]: of the clusters that were seen exactly

    def after(self, earlier: "Trial | None") -> "Trial":
        """With a fading memory of `earlier` probes."""
        if earlier is None:
            return self
        pairs = ((self.squares, earlier.squares), (self.errors, earlier.errors))
        squares, errors = (torch.lerp(new, old, tuning.MEMORY) for new, old in pairs)
        return Trial(self.ceiling, squares, errors, self.shares)

    def thresholds(self, tolerance: float, price: float) -> Tensor:
        """[N, 1]: the loosest that meets `tolerance`; minus infinity if none does, or pays at `price` a key."""
        excess = (self.errors / (self.squares * tolerance**2)).nan_to_num(0).clamp(min=1e-6).log()
        excess = excess.flip(1).cummax(1).values.flip(1)
        # How far down the ladder the excess reaches zero, read off linearly between rungs.
        steps = (excess[:, :-1] / (excess[:, :-1] - excess[:, 1:]).clamp(min=1e-9)).clamp(0, 1)
        share = self.shares[:, :1] + (steps * self.shares.diff()).sum(1, keepdim=True)
        found = self.squares.log() / 2 + math.log(self.ceiling) - steps.sum(1, keepdim=True) * math.log(tuning.RUNG)
        return found.masked_fill((excess[:, -1:] > 0) | (share * price > tuning.WORTHWHILE_COST), -math.inf)


def ladder(squares: Tensor, ceiling: float) -> Tensor:
    """[..., rungs]: the thresholds to try, for outputs whose mean square is [..., 1]."""
    steps = torch.arange(tuning.RUNGS, device=squares.device) * math.log(tuning.RUNG)
    return squares.log() / 2 + (math.log(ceiling) - steps)


@torch.no_grad()
def probe(
    query: Tensor,
    stops: Tensor | None,
    near: Table,
    far: Index | None,
    shape: tuple[int, int],
    scale: float,
    ceiling: float,
    places: Tensor | None = None,
) -> Trial:
    """Try the ladder on `query` [H, P, D]. `shape` is the number of key heads and the values' width."""
    (heads, width), rungs = shape, tuning.RUNGS
    query = query.nan_to_num(0, 0, 0)
    exact = query.new_empty(*query.shape[:2], width, dtype=wide(query.dtype))
    attend_clusters(query, near, far, Routing(exact.new_full((heads, 1), -math.inf)), exact, scale=scale, stops=stops)
    squares = exact.square().view(heads, -1, width).sum(2).mean(1, keepdim=True)
    if far is None:
        return Trial(ceiling, squares, squares.new_zeros(heads, rungs), squares.new_zeros(heads, rungs))
    thresholds = ladder(squares, ceiling).repeat(1, query.shape[1])
    routing = Routing(thresholds, places=None if places is None else places.repeat_interleave(rungs))
    query, tried = query.repeat_interleave(rungs, 1), exact.repeat_interleave(rungs, 1)
    stops = None if stops is None else stops.repeat_interleave(rungs)
    counts = attend_clusters(query, near, far, routing, tried, scale=scale, stops=stops)
    errors = (tried.unflatten(1, (-1, rungs)) - exact[:, :, None]).square().sum(3).view(heads, -1, rungs).mean(1)
    return Trial(ceiling, squares, errors, counts.reshape(heads, -1, rungs).to(exact).mean(1) / far.landmarks.length)
