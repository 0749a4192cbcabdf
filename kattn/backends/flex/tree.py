"""The `heights` of a tree's level in one launch, where torch takes fifty and copies the points."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kattn.backends.index import TREE_SAMPLE, TREE_STEPS
from kattn.backends.triton.common import ceil_div, load_flat, on_device

_STEPS, _LARGEST = tl.constexpr(TREE_STEPS), tl.constexpr(torch.finfo(torch.float32).max)
_PART = tl.constexpr(1024)  # of a node, for one program; each finds the direction anew


@triton.jit
def _along(x: tl.tensor, direction: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    found = tl.sum(x * direction[None, :], 1)
    return tl.where(is_real, tl.where(found == found, tl.minimum(found, _LARGEST), 0.0), float("inf"))


@triton.jit(do_not_specialize=["length", "nodes", "room"])
def _heights(
    points: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    nodes: tl.tensor,
    room: tl.tensor,
    W: tl.constexpr,
    WP: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> None:
    node, picks = tl.program_id(0).to(tl.int64), tl.arange(0, SAMPLE)
    points += node // nodes * length * W
    members += node * room
    size = tl.load(sizes + node)
    count = tl.maximum(tl.minimum(size, SAMPLE), 1)
    is_real = picks < count
    some = load_flat(points, tl.load(members + picks * size // count, mask=is_real, other=0), is_real, W, WP)
    some = tl.where(is_real[:, None], some - (tl.sum(some, 0) / count)[None, :], 0.0)
    is_upper = picks == tl.argmax(tl.sum(some * some, 1), 0)
    direction = tl.sum(tl.where(is_upper[:, None], some, 0.0), 0)
    for _ in range(_STEPS):
        own = _along(some, direction, is_real)
        is_tied = (own[None, :] == own[:, None]) & (picks[None, :] < picks[:, None])
        is_upper = tl.sum(((own[None, :] < own[:, None]) | is_tied).to(tl.int32), 1) >= (count + 1) // 2
        direction = tl.sum(tl.where(is_upper[:, None], some, 0.0), 0)
    first = tl.program_id(1) * _PART
    for start in range(first, tl.minimum(first + _PART, room), SAMPLE):
        slots = start + picks
        x = load_flat(points, tl.load(members + slots, mask=slots < size, other=0), slots < size, W, WP)
        tl.store(out + node * room + slots, _along(x, direction, slots < size), mask=slots < room)


def heights(points: Tensor, members: Tensor, sizes: Tensor) -> Tensor:
    (heads, nodes, room), (_, length, width) = members.shape, points.shape
    out, wide = points.new_empty(members.shape), triton.next_power_of_2(width)
    tensors = (x.contiguous() for x in (points, members, sizes))
    constants = (width, wide, min(triton.next_power_of_2(room), TREE_SAMPLE))
    with on_device(points):
        grid = (heads * nodes, ceil_div(room, _PART.value))
        _heights[grid](*tensors, out, length, nodes, room, *constants, num_warps=8 if wide <= 128 else 16)
    return out
