"""Positive feature maps for attention, which weigh key j for query i by Σ_f φ_f(q_i) ψ_f(k_j).

Keys are summarised, for each feature, by their mean value and the log of their total weight.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.ops.attend import Partial, attend, weigh
from kattn.ops.masks import mask_to_bias
from kattn.ops.scan import scan
from kattn.runtime import widen

_RELU_FLOOR = 1e-3  # as in Choromanski et al. 2021; without it a query may share no feature with any key


class FeatureMap(ABC):
    @abstractmethod
    def summarise(self, key: Tensor, value: Tensor, mask: Tensor | None) -> Partial:
        """[B, Hkv, F, Dv] and [B, Hkv, F], in fp32 or wider."""

    @abstractmethod
    def read(self, query: Tensor, summary: Partial) -> Partial: ...

    @abstractmethod
    def scan(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, past: Partial | None) -> Partial:
        """Query i sees `past` and the keys up to i."""

    def rescaled(self, query: Tensor, result: Partial) -> Partial:
        """A result of `read` or `scan` with the query's own factor, which matters only beside exact attention."""
        return result


@dataclass
class Exponential(FeatureMap):
    """FAVOR+, exp(w·x - |x|²/2), on the fused kernels: no L × F matrix is stored."""

    projections: Tensor  # [F, D], or with leading [B, Hkv] when there is no scan
    scale: float

    def summarise(self, key: Tensor, value: Tensor, mask: Tensor | None, tilt: Tensor | None = None) -> Partial:
        bias = torch.linalg.vector_norm(key, dim=-1, dtype=self.projections.dtype).square() * (-self.scale / 2)
        bias = bias if tilt is None else bias + tilt
        if mask is not None:
            bias = torch.where(mask[:, None], bias, -math.inf)
        features = self.projections.expand(*key.shape[:2], -1, -1)
        return attend(features, key, value, bias, scale=math.sqrt(self.scale))

    def read(self, query: Tensor, summary: Partial) -> Partial:
        features = self.projections.expand(*summary[1].shape[:2], -1, -1)
        return attend(query, features, *summary, scale=math.sqrt(self.scale))

    def scan(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, past: Partial | None) -> Partial:
        bias = mask_to_bias(mask, key.dtype)
        return scan(query, key, value, self.projections, bias, past, scale=self.scale)

    def rescaled(self, query: Tensor, result: Partial) -> Partial:
        squares = torch.linalg.vector_norm(query, dim=-1, dtype=self.projections.dtype).square()
        return result[0], result[1] - squares * (self.scale / 2) - math.log(len(self.projections))


@dataclass
class Explicit(FeatureMap):
    """Any positive features, given as functions from [B, H, L, D] to their logarithms [B, H, L, F]."""

    query_logs: Callable[[Tensor], Tensor]
    key_logs: Callable[[Tensor], Tensor]

    def summarise(self, key: Tensor, value: Tensor, mask: Tensor | None) -> Partial:
        logs = self.key_logs(widen(key)).mT
        return weigh(logs if mask is None else torch.where(mask[:, None, None], logs, -math.inf), widen(value))

    def read(self, query: Tensor, summary: Partial) -> Partial:
        means, weights = summary
        logs = self.query_logs(widen(query)).reshape(*weights.shape[:2], -1, weights.shape[2])
        out, lse = weigh(logs + weights[:, :, None], means)
        return out.view(*query.shape[:3], -1), lse.view(query.shape[:3])

    def scan(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, past: Partial | None) -> Partial:
        query, key = self.query_logs(widen(query)), self.key_logs(widen(key))
        return scan(query, key, widen(value), None, mask_to_bias(mask, key.dtype), past, scale=1.0)


def relu(projections: Tensor, scale: float) -> Explicit:
    def logs(x: Tensor) -> Tensor:
        return ((x @ projections.T * math.sqrt(scale)).relu() + _RELU_FLOOR).log() - math.log(len(projections)) / 2

    return Explicit(logs, logs)


def elu(scale: float) -> Explicit:
    """ELU + 1, with a feature for each dimension: Katharopoulos et al. 2020, "Transformers are RNNs"."""

    def logs(x: Tensor) -> Tensor:
        x = x * math.sqrt(scale)
        return torch.where(x > 0, x.relu().log1p(), x) - math.log(x.shape[-1]) / 2

    return Explicit(logs, logs)


def learned(table: Tensor, query_heads: int, scale: float) -> Explicit:
    """softmax(W x + b) exp(u·x + g), for x centred and scaled. The softmax is from Zhang et al. 2024, "Hedgehog".

    `table` is [H + Hkv, F + 2, D + 1]. For each query head and then each key head, it has F rows [W | b], the row
    [u | g], and the row [centre | log of the gain].
    """

    def logs_by(table: Tensor) -> Callable[[Tensor], Tensor]:
        def logs(x: Tensor) -> Tensor:
            x = torch.add(-table[:, -1:, :-1], x, alpha=math.sqrt(scale)) * table[:, -1:, -1:].exp()
            logits, mass = (F.pad(x, (0, 1), value=1.0) @ table[:, :-1].mT).split([table.shape[1] - 2, 1], -1)
            return logits.log_softmax(-1) + mass

        return logs

    return Explicit(logs_by(table[:query_heads]), logs_by(table[query_heads:]))


def starting_table(projections: Tensor, heads: int) -> Tensor:
    """For `learned`: FAVOR+'s projections at half their size, which trains faster, and no offsets."""
    table = F.pad(projections / 2, (0, 1, 0, 2))
    return table.expand(heads, -1, -1).clone()
