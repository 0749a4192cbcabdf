"""Linformer: attention to a few learned mixtures of the positions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.approx.projections import draw_projections, seeded_projections
from kattn.checks import require_integer
from kattn.methods.base import Call, Heads, Method
from kattn.ops.attend import attend
from kattn.ops.masks import masked_mean
from kattn.runtime import widen

_MOST_RANK, _MOST_WEIGHTS = 2**13, 2**28


@dataclass(frozen=True)
class Linformer(Method):
    """Wang et al. 2020, "Linformer: Self-Attention with Linear Complexity": softmax(Q (EK)ᵀ) EV.

    E is learned, and shared by a layer's heads, keys and values. Its n-th column belongs to the n-th real key.
    Guard: keys and values are centred, so that a shift of the keys is ignored and the weights sum to one.

    Args:
        rank: The rows of E.
        length: Its columns, and so the most real keys that a row may have.
        seed: Of its starting values.
    """

    rank: int = 64
    length: int = 8192
    seed: int = 0

    name = "linformer"
    size = "rank"
    needs_training = True

    def __post_init__(self) -> None:
        self._require(require_integer, "rank", 1, _MOST_RANK)
        self._require(require_integer, "length", 1, _MOST_WEIGHTS // self.rank)
        self._require(require_integer, "seed", 0)

    @property
    def learns(self) -> bool:
        return True

    def start_learning(self, table: Tensor, call: Call) -> None:
        """As means of runs of keys, which follow softmax better than a random mixture."""
        count = min(call.key.shape[2], self.length)
        runs = F.one_hot(torch.arange(count, device=table.device) * self.rank // count, self.rank)
        table[:count] = runs / runs.sum(0).clamp(min=1)

    def refusal(self, *, is_causal: bool) -> str | None:
        if is_causal:
            return "Linformer cannot be causal, as its projections mix in later tokens; use Refined, Performer or Exact"
        return None

    def draw(self, dim: int, index: int = 0, heads: Heads = (1, 1)) -> Tensor:
        """Eᵀ."""
        return draw_projections("gaussian", self.length, self.rank, self.seed, index) * self.length**-0.5

    def compute(self, call: Call) -> Tensor:
        key, value, mask = widen(call.key), widen(call.value), call.padding.keys
        mixtures, mean = self._columns(call, key), masked_mean(value, mask)
        keys, values = mixtures @ (key - masked_mean(key, mask)), mixtures @ (value - mean)
        return attend(widen(call.query), keys, values + mean, scale=call.scale)[0]

    def _columns(self, call: Call, key: Tensor) -> Tensor:
        """E for these keys, [B or 1, 1, rank, Lk], with zeros for padding."""
        mask, count = call.padding.keys, key.shape[2]
        if count > self.length and (real := count if mask is None else int(mask.sum(1).max())) > self.length:
            raise ValueError(f"this Linformer takes {self.length:,} keys a row, not {real:,}; raise its length option")
        if call.extras.projections is None:
            table = seeded_projections("gaussian", self.length, self.rank, self.seed, key.device, key.dtype)
            table = table * self.length**-0.5
        else:
            table = call.given_projections(self.length, self.rank)
        if mask is None:
            return table[:count].T[None, None]
        return (F.embedding((mask.cumsum(1) - 1).clamp(min=0), table) * mask[..., None]).mT[:, None]
