"""The causal scan and both halves of its backward pass, as three runs of one kernel.

In a sweep, *readers* attend through features to the *writers* at or before them: queries to keys, or for the keys'
gradients, in reverse, keys to queries.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from kattn.runtime import LOG2E

FLOOR = -1e30  # a level below every real one, whose differences are still finite


class Side(NamedTuple):
    """Tokens in one role. Each has a vector and a scalar, which together extend a value by one column."""

    tokens: Tensor  # [B, H or Hkv, L, D]
    bias: Tensor  # [B, H or Hkv, L]: added to its log-features
    vectors: Tensor  # [B, H or Hkv, L, Dv]
    scalars: Tensor  # [B, H or Hkv, L]


class Scan(ABC):
    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, projections: Tensor, bias: Tensor, scale: float
    ) -> None:
        self.query, self.root, self.projections = query, math.sqrt(scale), projections
        if projections.shape[1]:
            norms = torch.linalg.vector_norm(key, dim=-1, dtype=torch.float32)
            bias = torch.addcmul(bias, norms, norms, value=-scale / 2)
        self.keys = Side(key, bias.expand(key.shape[:3]), value, bias.new_ones(()).expand(key.shape[:3]))

    @abstractmethod
    def attend(self, queries: Side, carried: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp. `carried` is the past for each query head: sums, totals and levels."""

    @abstractmethod
    def gradients(self, readers: Side, writers: Side, carried: tuple[Tensor, ...], reverse: bool) -> tuple[Tensor, ...]:
        """Of the readers' tokens and, in reverse, their vectors. `carried` ends as the state after the last writer."""

    @abstractmethod
    def baselines(self, out: Tensor, grad_out: Tensor, grad_lse: Tensor) -> Tensor:
        """out · grad_out - grad_lse"""

    def _carried(self, summary: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        seen, group = weight > -math.inf, self.query.shape[1] // weight.shape[1]
        state = (summary * seen[..., None], seen.float(), (weight * LOG2E).clamp(min=FLOOR))
        return tuple(x.contiguous() if group == 1 else x.repeat_interleave(group, 1) for x in state)

    def forward(self, summary: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        zeros = weight.new_zeros(()).expand(self.query.shape[:3])
        return self.attend(Side(self.query, zeros, self.query, zeros), self._carried(summary, weight))

    def backward(
        self, summary: Tensor, weight: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor
    ) -> list[Tensor]:
        """Gradients of query, key, value, summary and weight, and zeros for the projections."""
        group = self.query.shape[1] // weight.shape[1]

        def by_key_head(x: Tensor) -> Tensor:
            return x if group == 1 else x.unflatten(1, (-1, group)).sum(2)

        scalars = self.baselines(out, grad_out, grad_lse).neg_()
        queries = Side(self.query, torch.where(lse == -math.inf, lse, -lse), grad_out, scalars)
        grad_query = self.gradients(queries, self.keys, self._carried(summary, weight), False)[0]
        sums, total, level = later = self._carried(summary, torch.full_like(weight, -math.inf))
        grad_key, grad_value = map(by_key_head, self.gradients(self.keys, queries, later, True))
        share = (level / LOG2E + weight.repeat_interleave(group, 1)).exp()
        grad_summary = by_key_head(sums * share[..., None])
        grad_weight = (grad_summary * summary).sum(-1) + by_key_head(total * share)
        return [grad_query, grad_key, grad_value, torch.zeros_like(self.projections), grad_summary, grad_weight]
