"""What `attend_tiles` and `vote` take, on any backend. Tensors are for N key heads, of any rows of a batch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from kattn.backends.index import CLUSTER

TILE = 64  # queries, and keys: the fewest that fill a tensor core's product on Hopper
PAIR = TILE // CLUSTER  # clusters to a tile of keys


class Lists(NamedTuple):
    """For each tile on one side, some tiles on the other, as FlexAttention takes them. Both are int32."""

    counts: Tensor  # [N, tiles]
    indices: Tensor  # [N, tiles, others]: the listed ones come first


class Pattern(NamedTuple):
    """Which keys each query sees."""

    masked: Tensor  # [N, query tiles, key tiles]: where it sees those that `sees` allows
    sees: Callable[..., Tensor]  # of the head, the query, the key, and `tables`
    tables: tuple[Tensor, ...]
    whole: Tensor | None = None  # as `masked`, and apart from it: where it sees them all


class Voters(NamedTuple):
    """Tiles of queries [N, T, TILE, ...], with what their scores need beside the landmarks."""

    query: Tensor
    unusual: Tensor  # as in `Index`
    near: Tensor  # the log weight of the keys that it sees anyway
    floor: Tensor  # the least log weight that a share is measured against; infinity for a query with no vote


class Quorum(NamedTuple):
    """A cluster is chosen for a whole tile, too, if `votes` of its queries score it within `gap` of the threshold."""

    votes: int
    gap: float


def listed(tiles: Tensor) -> Lists:
    flags = tiles.byte()
    return Lists(flags.sum(2).int(), flags.argsort(dim=2, descending=True, stable=True).int())
