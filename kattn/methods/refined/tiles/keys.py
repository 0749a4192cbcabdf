"""The keys of every head of a batch, clustered."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends.index import CLUSTER, Metric, Summary
from kattn.backends.tiles import TILE
from kattn.methods.refined.indexing import Clusters, describe
from kattn.ops.masks import real_first, take_tokens
from kattn.ops.sparse import cluster_tiles
from kattn.runtime import group_rows, inverse_order


class Keys(NamedTuple):
    """N heads. The first of their keys are clustered; all come in whole tiles."""

    key: Tensor  # [N, S, D], in their own order
    value: Tensor
    real: Tensor  # [N, S]; in each stretch that was clustered together, the real ones come first in either order
    labels: Tensor  # [N, clustered]: each one's cluster
    members: tuple[Tensor, Tensor]  # the clustered keys and values, cluster after cluster
    landmarks: tuple[Tensor, Tensor]  # in the keys' dtype, and filled up to whole tiles
    terms: Tensor  # [N, 4, landmarks]: the bias, which is minus infinity where there is no cluster, and the risk
    gauges: Tensor  # [N, stretches, D + 1, D]: directions, and then their offsets

    @property
    def tiles(self) -> int:
        """Of members."""
        return self.labels.shape[1] // TILE


def whole_tiles(x: Tensor, dim: int, fill: float = 0.0) -> Tensor:
    spare = -x.shape[dim] % TILE
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, spare), value=fill) if spare else x


def compact(x: Tensor, mask: Tensor | None) -> Tensor:
    """[B, H, L, D] with the tokens of `mask` first, in whole tiles."""
    return whole_tiles(x if mask is None else take_tokens(x, real_first(mask)), 2)


def count_of(mask: Tensor | None, x: Tensor, heads: int) -> Tensor:
    """[B · heads, 1]: the tokens of `x` [B, H, L, D] that are in `mask`."""
    counts = torch.full((len(x), 1), x.shape[2], device=x.device) if mask is None else mask.sum(1, keepdim=True)
    return counts.repeat_interleave(heads, 0)


def clustered(
    shapers: Tensor, key: Tensor, value: Tensor, counts: Tensor | None = None, margin: float = 1.0
) -> Clusters:
    """Stretches of keys [N, J, L, D], each by itself, for their queries [N, J, M, D]. All come out as [N, J, ...]."""
    heads, stretches, length, _ = key.shape
    real = torch.full((heads * stretches, 1), length, device=key.device) if counts is None else counts

    def cluster(key: Tensor, value: Tensor, metric: Metric) -> tuple[Tensor, Summary]:
        return cluster_tiles(key, value, metric, real)

    found = describe(shapers.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), cluster, real, margin)
    return Clusters(*(x.unflatten(0, (heads, stretches)) for x in found))


def joined(key: Tensor, value: Tensor, real: Tensor, parts: list[Clusters]) -> Keys:
    """`parts` follow one another from the first key on."""
    orders, start = [], 0
    for part in parts:
        _, stretches, length = part.order.shape
        starts = start + length * torch.arange(stretches, device=key.device)
        orders.append((part.order + starts[:, None]).flatten(1))
        start += stretches * length
    order = torch.cat(orders, 1)
    keys, values, bias, risk = (
        torch.cat([x.flatten(1, 2) for x in column], 1)
        for column in zip(*((x.keys, x.values, x.bias, x.risk.mT) for x in parts))
    )
    terms = torch.cat([whole_tiles(bias, 1, -math.inf)[:, None], whole_tiles(risk, 1).mT], 1)
    keys, values = (whole_tiles(x, 1).to(key.dtype) for x in (keys, values))
    gauges = torch.cat([torch.cat([x.directions.mT, x.offsets[:, :, None]], 2) for x in parts], 1)
    members = group_rows(key, order), group_rows(value, order)
    return Keys(key, value, real, inverse_order(order) // CLUSTER, members, (keys, values), terms, gauges)


def real_tiles(keys: Keys) -> tuple[Tensor, Tensor]:
    """[N, tiles] each: whether a tile of members has any real key, and only real ones."""
    real = keys.real[:, : keys.labels.shape[1]].unflatten(1, (-1, TILE))
    return real[..., 0], real[..., -1]
