"""Sorting tokens into tiles, the vote by which tiles of queries choose tiles of keys, and attention to those."""

import torch
from torch import Tensor

from kattn import backends
from kattn.backends import flex
from kattn.backends.index import CLUSTER, Metric, Summary
from kattn.backends.tiles import TILE, Pattern, Quorum, Voters
from kattn.backends.torch.clusters import as_points, summarise
from kattn.backends.torch.tree import tree_order
from kattn.ops.attend import Partial


def is_tiled(like: Tensor | torch.device) -> bool:
    """Whether the chosen backend routes whole tiles for such queries, where it would otherwise route each one."""
    if (name := backends.current()) != "auto":
        return name in ("flex", "triton")
    return flex.supports("sparse", like, like, like) if isinstance(like, Tensor) else flex.runs_on(like)


def sort_tiles(points: Tensor, counts: Tensor, like: Tensor, leaf: int = TILE) -> Tensor:
    """An order [N, L] of the first `counts` [N, 1] points of tokens `like`, in which each tile and leaf is alike."""
    return tree_order(points, counts, leaf, TILE, backends.find("tree", "flex", like, like, like).heights)


def cluster_tiles(key: Tensor, value: Tensor, metric: Metric, counts: Tensor) -> tuple[Tensor, Summary]:
    """`cluster` for the first `counts` [N, 1] tokens, such that the clusters of a tile are alike too."""
    order = sort_tiles(as_points(key, value, metric), counts, key, CLUSTER)
    return order, summarise(key, value, metric, order, counts)


def attend_tiles(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, bias: Tensor | None = None, *, scale: float
) -> Partial:
    """`attend` for queries [N, T, TILE, D] and keys [N, S · TILE, D] of one dtype, with `bias` [N, S · TILE]."""
    kernels = backends.find("sparse", "flex", query, key, value)
    out, lse = kernels.attend(query.flatten(1, 2), key, value, bias, pattern, scale)
    return out.unflatten(1, query.shape[1:3]), lse.unflatten(1, query.shape[1:3])


def vote(
    voters: Voters,
    landmarks: Tensor,
    terms: Tensor,
    reach: Tensor,
    thresholds: Tensor,
    quorum: Quorum | None,
    *,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """For each threshold and tile of keys, the first query of a tile that scores one of its clusters higher.

    Args:
        voters: T tiles.
        landmarks: [N, C, D], in the queries' dtype, and a whole number of tiles.
        terms: [N, 4, C]: each landmark's bias, and then its `risk` as in `Index`.
        reach: [N, T]: how many tiles of keys a tile of queries can see.
        thresholds: [N, T, R].
        quorum: Makes the first query count as having chosen what many nearly did.
        scale: Of the logits.

    Returns:
        [N, T, R, C / PAIR] in int8, with TILE where no query does; and the log weight [N, T, TILE] that each query's
        shares were measured against.
    """
    kernels = backends.find("votes", "flex", voters.query, landmarks, landmarks)
    return kernels.vote(voters, landmarks, terms, reach, thresholds, quorum, scale)
