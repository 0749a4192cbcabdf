"""Reformer: attention within buckets found by locality-sensitive hashing."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.approx.projections import draw_projections, seeded_projections
from kattn.checks import require_integer
from kattn.methods.base import Call, Heads, Method
from kattn.methods.reformer.buckets import attend_round, hash_round
from kattn.ops.attend import merge
from kattn.ops.masks import masked_mean, true_mask
from kattn.runtime import group_rows, widen

_MOST_BUCKETS, _MOST_CHUNK, _MOST_ROUNDS = 2**12, 2**12, 64


@dataclass(frozen=True)
class Reformer(Method):
    """Kitaev et al. 2020, "Reformer: The Efficient Transformer": the attention, without the reversible layers.

    In each round x falls in bucket argmax [xR, -xR], for a Gaussian R. A query takes one softmax over the keys that it
    meets in any round, or if there are none, the value at its own position.
    Unlike the paper's, queries and keys need not be equal, and a query's keys are counted from its own place in its
    bucket. The paper's fixed chunks would let later tokens move an earlier output.
    Guard: when bidirectional, the keys are centred before they are hashed.

    Args:
        buckets: An even number.
        chunk: The most keys of its bucket that a query sees in a round: the nearest in position.
        rounds: Of hashing.
        seed: Of the rotations.
    """

    buckets: int = 16
    chunk: int = 64
    rounds: int = 4
    seed: int = 0

    name = "reformer"
    needs_training = True

    def __post_init__(self) -> None:
        self._require(require_integer, "buckets", 2, _MOST_BUCKETS)
        self._require(require_integer, "chunk", 1, _MOST_CHUNK)
        self._require(require_integer, "rounds", 1, _MOST_ROUNDS)
        self._require(require_integer, "seed", 0)
        if self.buckets % 2:
            raise ValueError(f"reformer: buckets come in pairs, so there cannot be {self.buckets}")

    @property
    def takes_projections(self) -> bool:
        return True

    def reseeded(self, step: int) -> "Reformer":
        return dataclasses.replace(self, seed=self.seed + step)

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        return "in cross-attention a query has no place among its bucket's keys" if independent_queries else None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        return not is_causal and query.shape[2] != key.shape[2]

    def draw(self, dim: int, index: int = 0, heads: Heads = (1, 1)) -> Tensor:
        """Each round's Rᵀ, one below another."""
        return draw_projections("gaussian", self.rounds * self.buckets // 2, dim, self.seed, index)

    def compute(self, call: Call) -> Tensor:
        centred = widen(call.key) if call.is_causal else call.key - masked_mean(call.key, call.padding.keys)
        query, key, value = (call.by_query_head(widen(x)).flatten(0, 1) for x in (call.query, centred, call.value))
        real = true_mask(call.padding.keys, call.key).repeat_interleave(call.query.shape[1], 0)
        shape = self.rounds * self.buckets // 2, key.shape[2]
        if call.extras.projections is None:
            rotations = seeded_projections("gaussian", *shape, self.seed, key.device, key.dtype)
        else:
            rotations = call.given_projections(*shape)
        after = 0 if call.is_causal else self.chunk // 2
        rounds = [
            hash_round(query.detach(), key.detach(), real, rotation, self.chunk - after, after)
            for rotation in rotations.chunk(self.rounds)
        ]
        query, size = query * call.scale, min(self.chunk, key.shape[1])
        out, lse = merge(*(attend_round(query, key, value, rounds[: n + 1], size) for n in range(self.rounds)))
        own = _own_values(value, real, call.is_causal)[:, key.shape[1] - query.shape[1] :]
        return torch.where((lse == -math.inf)[..., None], own, out).unflatten(0, call.query.shape[:2])


def _own_values(value: Tensor, real: Tensor, is_causal: bool) -> Tensor:
    """At padding, the last real one before it; or if there is none, the first, or zeros where that is hidden."""
    nearest = (real * torch.arange(real.shape[1], device=real.device)).cummax(1).values
    if not is_causal:
        nearest = torch.maximum(nearest, real.to(torch.uint8).argmax(1, keepdim=True))
    return group_rows(value, nearest) * real.gather(1, nearest)[..., None]
