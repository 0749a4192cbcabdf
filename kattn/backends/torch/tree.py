"""A balanced tree of points, a level at a time. Shapes depend on no value, so nothing is read from the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kattn.backends.index import TREE_SAMPLE, TREE_STEPS
from kattn.runtime import group_rows


def heights(points: Tensor, members: Tensor, sizes: Tensor) -> Tensor:
    """How far each of `members` [N, nodes, room] lies along its node's direction; infinity past `sizes` [N, nodes, 1].

    The direction is from balanced 2-means on a sample of the node.
    """
    own = group_rows(points, members.flatten(1)).unflatten(1, members.shape[1:])
    slots, count = torch.arange(members.shape[2], device=points.device), sizes.clamp(1, TREE_SAMPLE)
    picks, some = slots[:TREE_SAMPLE], own
    if len(slots) > TREE_SAMPLE:
        some = torch.take_along_dim(own, (picks * sizes // count)[..., None], 2)
    is_real, is_upper = picks < count, (picks >= (count + 1) // 2).to(points)
    some = (some - is_real.to(points)[:, :, None] @ some / count[..., None]) * is_real[..., None]

    def along(x: Tensor, direction: Tensor, is_real: Tensor) -> Tensor:
        return (x @ direction.mT)[..., 0].nan_to_num().masked_fill(~is_real, math.inf)

    direction = torch.take_along_dim(some, some.norm(dim=3).argmax(2)[..., None, None], 2)
    for _ in range(TREE_STEPS):
        ranked = along(some, direction, is_real).argsort(dim=2, stable=True)
        direction = is_upper.scatter(2, ranked, is_upper)[:, :, None] @ some
    return along(own, direction, slots < sizes)


@torch.no_grad()
def tree_order(
    points: Tensor, counts: Tensor | None, leaf: int, unit: int, heights: Callable[..., Tensor] = heights
) -> Tensor:
    """[N, L]: an order of the first `counts` [N, 1] of `points` [N, L, W], in which each run of `leaf` is alike.

    So is each run of `unit`, which is one leaf or two. The other points stay where they are.
    """
    heads, length, _ = points.shape
    places, sides = (torch.arange(n, device=points.device) for n in (length, 2))
    counts = places.new_full((heads, 1), length) if counts is None else counts
    members, sizes = places.expand(heads, 1, length), counts[..., None]  # each node has room for the largest
    while (room := members.shape[2]) > leaf:
        step = unit if room > unit else leaf
        ranked = members.gather(2, heights(points, members, sizes).argsort(dim=2, stable=True))
        left, slots = (sizes + (step - 1)) // (2 * step) * step, places[: math.ceil(room / (2 * step)) * step]
        taken = torch.addcmul(slots, left[..., None], sides[:, None]).clamp_(max=room - 1).flatten(2)
        sizes = torch.cat([left, sizes - left], 2).view(heads, -1, 1)
        members = ranked.gather(2, taken).view(heads, -1, len(slots)).masked_fill_(slots >= sizes, length - 1).sort()[0]
    is_spare = (places[:room] >= sizes).flatten(1).byte()
    order = members.flatten(1).gather(1, is_spare.argsort(dim=1, stable=True)[:, :length])
    return torch.where(places < counts, order, places)
