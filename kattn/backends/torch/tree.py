"""A balanced tree of points, a level at a time. Shapes depend on no value, so nothing is read from the device."""

import math

import torch
from torch import Tensor

from kattn.backends.index import TREE_SAMPLE, TREE_STEPS
from kattn.runtime import group_rows


@torch.no_grad()
def tree_order(points: Tensor, counts: Tensor | None, leaf: int, unit: int) -> Tensor:
    """[N, L]: an order of the first `counts` [N, 1] of `points` [N, L, W], in which each run of `leaf` is alike.

    So is each run of `unit`, which is one leaf or two. The other points stay where they are.
    """
    heads, length, _ = points.shape
    places = torch.arange(length, device=points.device)
    counts = places.new_full((heads, 1), length) if counts is None else counts
    members, sizes = places.expand(heads, 1, length), counts[..., None]  # each node has room for the largest
    while (room := members.shape[2]) > leaf:
        step = torch.where(sizes > unit, unit, leaf)
        left = (sizes + step - 1) // (2 * step) * step
        own = group_rows(points, members.flatten(1)).unflatten(1, (-1, room))
        members = members.gather(2, _is_upper(own, _direction(own, sizes), sizes, left).argsort(dim=2, stable=True))
        slots = places[: math.ceil(room / (2 * unit)) * unit if room > unit else leaf]
        right = members.gather(2, (left + slots).clamp(max=room - 1))
        members = torch.stack([members[..., : len(slots)], right], 2).flatten(1, 2)
        sizes = torch.stack([left, sizes - left], 2).flatten(1, 2)
    is_spare = (places[:room] >= sizes).flatten(1).byte()
    order = members.flatten(1).gather(1, is_spare.argsort(dim=1, stable=True)[:, :length])
    return torch.where(places < counts, order, places)


def _direction(points: Tensor, sizes: Tensor) -> Tensor:
    """[N, nodes, 1, W]: by balanced 2-means on a sample of each node."""
    count = sizes.clamp(1, TREE_SAMPLE)
    picks = torch.arange(min(points.shape[2], TREE_SAMPLE), device=points.device)
    is_real, some = (picks < count)[..., None], points
    if points.shape[2] > TREE_SAMPLE:
        some = torch.take_along_dim(points, (picks * sizes // count)[..., None], 2)
    some = (some - (some * is_real).sum(2, keepdim=True) / count[..., None]) * is_real
    direction, lower = torch.take_along_dim(some, some.norm(dim=3).argmax(2)[..., None, None], 2), (count + 1) // 2
    for _ in range(TREE_STEPS):
        direction = _is_upper(some, direction, count, lower).to(some)[:, :, None] @ some
    return direction


def _is_upper(points: Tensor, direction: Tensor, sizes: Tensor, lower: Tensor) -> Tensor:
    """Zero for the `lower` lowest of each node's points along its direction, and one for the rest of its room."""
    slots = torch.arange(points.shape[2], device=points.device)
    heights = (points @ direction.mT)[..., 0].nan_to_num().masked_fill(slots >= sizes, math.inf)
    is_upper = (slots >= lower).byte()
    return is_upper.scatter(2, heights.argsort(dim=2, stable=True), is_upper)
