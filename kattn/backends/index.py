"""What `cluster` and `attend_clusters` take and give, on any backend. Tensors are for the N key heads of one row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from torch import Tensor

CLUSTER = 32  # keys to a landmark; docs/development.md has why not 16 or 64
UNLIMITED = 2**31
SCOUTED = 3  # blocks of scouts on each side of a query's own

# A tree halves each node along a direction found by balanced 2-means on a sample of its points.
TREE_SAMPLE, TREE_STEPS = 128, 3


class Table(ABC):
    """Keys, values and a bias for each, in the form that a backend attends to. It grows at its end."""

    length: int
    kernels: ClassVar[str]  # the module that works on it
    rounds: ClassVar[bool] = False  # whether it is packed, and can hold 16 bits
    price: ClassVar[float]  # of a key in a chosen cluster, over that of a key in exact attention
    unclustered: ClassVar[int] = 0  # tokens at the start of a causal row for which clustering does not pay

    @abstractmethod
    def append(self, key: Tensor, value: Tensor, bias: Tensor | None = None, order: Tensor | None = None) -> None:
        """Add [N, L, D] and [N, L, Dv] with `bias` [N, L], as rearranged by `order` [N, L]."""

    @abstractmethod
    def read(self) -> tuple[Tensor, Tensor]:
        """The keys and values, up to the table's rounding."""

    @abstractmethod
    def empty(self, room: int = 0, *, centred: bool = True) -> Self:
        """A table of the same kind, which expects `room` tokens. If `centred`, it may shift all their logits alike."""

    @abstractmethod
    def copy(self, room: int = 0) -> Self:
        """A table that can grow apart from this one, and expects `room` tokens in all."""

    @abstractmethod
    def truncate(self, length: int) -> None: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...


class Metric(NamedTuple):
    """How a population of scaled queries sees the keys."""

    mean: Tensor  # [N, D]: the mean query
    root: Tensor  # [N, D, D]: |δ root|² is the variance of the logit of a difference δ between keys
    value_mean: Tensor  # [N, Dv]
    value_weight: Tensor  # [N]: what distances between values count for, beside those between keys


class Summary(NamedTuple):
    """C clusters, each as the mean query attends to it."""

    keys: Tensor  # [N, C, D]
    values: Tensor  # [N, C, Dv]
    bias: Tensor  # [N, C]: gives the landmark its cluster's whole weight
    variance: Tensor  # [N, C]: of a member's logit about the landmark's, weighted as the keys are
    mean_variance: Tensor  # the same, unweighted
    most_variance: Tensor  # and for the farthest member
    value_variance: Tensor  # [N, C]: the mean squared distance of its values from the mean of all


class Routing(NamedTuple):
    """How queries choose among the clusters of an `Index`."""

    thresholds: Tensor  # [N, 1 or Lq]; minus infinity asks for exact attention
    most: int = UNLIMITED  # clusters for a query
    places: Tensor | None = None  # [Lq], int32: where each query lies among the scouts, in self-attention


@dataclass
class Index:
    """Keys that queries reach through landmarks.

    A query q is as unusual as u, the length of its logits against `gauge`. It sees cluster c exactly where
    log(the landmark's share of its weight) + risk[0, c] + u risk[1, c] + u² risk[2, c] is above its threshold,
    and every cluster if u is above `strange`.

    `scouts` are some of the keys again, in their own order and in blocks of `CLUSTER`. A query looks at the first and
    the last block, and at those about its place. A scout's share, with its bias, can take its cluster above the
    threshold too. And no share is measured against less than the weight of the best scout.
    """

    members: Table  # cluster after cluster
    landmarks: Table
    risk: Tensor  # [N, 3, C]
    gauge: Table
    strange: float
    scouts: Table
    labels: Tensor  # [N, scouts], int32: the cluster of each
