"""Equal clusters, by halving the keys again and again, and each cluster's summary."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends.index import TREE_SAMPLE, TREE_STEPS, Metric, Summary
from kattn.backends.numba.launching import Kernel, Rows, dense, function, inlined, rows
from kattn.backends.numba.matrices import fetch, row_of
from kattn.backends.numba.products import ROWS, gather_product
from kattn.backends.numba.routing import cut_for
from kattn.backends.numba.vectors import (
    WIDTH,
    count_bits,
    exp2,
    floats,
    full,
    ints,
    load,
    load_first,
    padded,
    peak,
    prefetch,
    store,
    store_first,
    take_ticket,
    total,
)
from kattn.runtime import LOG2E

_FIGURES = len(Summary._fields) - 2
_DEPTH = 64  # of the stack of nodes


def cluster(key: Tensor, value: Tensor, metric: Metric) -> tuple[Tensor, Summary]:
    key, value = dense(key), dense(value)
    (heads, length, dim), value_dim = key.shape, value.shape[2]
    root = F.pad(metric.root, (0, -dim % WIDTH)).contiguous()
    facts = torch.cat([metric.mean, metric.value_mean, metric.value_weight[:, None]], 1)[:, None]
    order = key.new_empty(heads, length, dtype=torch.int32)
    found = key.new_empty(heads, -(-length // WIDTH), dim + value_dim + _FIGURES)
    width = padded(dim) + padded(value_dim)
    scratch = (length + ROWS + 2) * width + 2 * padded(length) + 2 * TREE_SAMPLE + 8 * _DEPTH
    tensors = (*map(rows, (key, value, root, facts, found)), order.data_ptr())
    _cluster(heads, 64 * heads * length * width, scratch, heads, length, *tensors)
    return order, Summary(*found[..., :-_FIGURES].split([dim, value_dim], 2), *found[..., -_FIGURES:].unbind(2))


@inlined
def _distance(x: Any, y: Any, width: int) -> Any:
    squares = full(0)
    for d in range(0, width, WIDTH):
        gap = load_first(x + d, width - d) - load_first(y + d, width - d)
        squares += gap * gap
    return total(squares)


@function
def _blend(target: Any, points: Any, stride: int, width: int, chosen: Any, weights: Any, count: int) -> None:
    for d in range(0, width, WIDTH):
        x = full(0)
        for j in range(count):
            x += load_first(points + (chosen[j] * stride + d), width - d) * weights[j]
        store_first(target + d, x, width - d)


@function
def _project(heights: Any, points: Any, width: int, chosen: Any, count: int, direction: Any, above: int) -> Any:
    """Writes the points' heights along `direction`, and returns one that at most `above` of them exceed."""
    low = np.float32(math.inf)
    store(heights + (count - 1) // WIDTH * WIDTH, -math.inf)
    for j in range(count):
        x, point, later = full(0), points + chosen[j] * width, points + chosen[min(j + 8, count - 1)] * width
        for d in range(0, width, WIDTH):
            prefetch(later + d)
            x += load(point + d) * load(direction + d)
        heights[j] = height = total(x)
        low = height if height < low else low
    return cut_for(heights, count, above, low)


@function
def _halve(points: Any, width: int, order: Any, count: int, left: int, scratch: Any, spare: Any) -> None:
    """Move to the front the `left` points that are lowest along a direction that parts them, keeping their order."""
    direction, weights, heights, size = (
        scratch,
        scratch + width,
        scratch + (width + TREE_SAMPLE),
        min(count, TREE_SAMPLE),
    )
    for j in range(size):
        spare[j], weights[j] = order[j * count // size], 1 / size
    _blend(direction, points, width, width, spare, weights, size)
    farthest, most = 0, np.float32(0)
    for j in range(size):
        distance = _distance(points + spare[j] * width, direction, width)
        farthest, most = (j, distance) if distance > most else (farthest, most)
    for d in range(0, width, WIDTH):
        store(direction + d, load(points + (spare[farthest] * width + d)) - load(direction + d))
    for _ in range(TREE_STEPS):
        cut, above = _project(heights, points, width, spare, size, direction, size // 2), 0
        for j in range(0, size, WIDTH):
            above += count_bits(load(heights + j) > cut)
        for j in range(size):
            weights[j] = (heights[j] > cut) - above / size
        _blend(direction, points, width, width, spare, weights, size)
    cut, lower, upper = _project(heights, points, width, order, count, direction, count - left), 0, 0
    for j in range(count):  # ties overflow into the upper part
        point, is_low = order[j], (not heights[j] > cut) & (lower < left)
        order[lower], spare[upper] = point, point
        lower, upper = lower + is_low, upper + 1 - is_low
    for j in range(upper):
        order[lower + j] = spare[j]


@function
def _summarise(
    found: Any,
    key: Rows,
    value: Rows,
    head: int,
    facts: Any,
    points: Any,
    width: int,
    members: Any,
    size: int,
    scratch: Any,
) -> None:
    weights, centre, figures = scratch, scratch + WIDTH, found + (key.width + value.width)
    store(weights, -math.inf)
    for j in range(size):
        fetch(row_of(key, head, members[j]), key.width)
        fetch(row_of(value, head, members[j]), value.width)
    for j in range(size + 1):  # the members' logits for the mean query, and last the landmark's
        if j == size:
            top = peak(load(weights))
            x = exp2((load(weights) - top) * LOG2E)
            figures[0] = top + np.log(total(x))
            store(weights, x * (np.float32(1) / total(x)))
            _blend(found, row_of(key, head, 0), key.stride, key.width, members, weights, size)
        x, source = full(0), found if j == size else row_of(key, head, members[j])
        for d in range(0, key.width, WIDTH):
            x += load_first(source + d, key.width - d) * load_first(facts + d, key.width - d)
        if j == size:
            figures[0] -= total(x)
        else:
            weights[j] = total(x)
    _blend(found + key.width, row_of(value, head, 0), value.stride, value.width, members, weights, size)
    _blend(centre, points, width, key.width, members, weights, size)
    weighted = plain = most = values = np.float32(0)
    for j in range(size):
        variance = _distance(points + members[j] * width, centre, key.width)
        weighted, plain, most = weighted + variance * weights[j], plain + variance, max(most, variance)
        values += _distance(row_of(value, head, members[j]), facts + key.width, value.width)
    figures[1], figures[2], figures[3], figures[4] = weighted, plain / size, most, values / size


@Kernel
def _cluster(
    counter: int,
    scratch: int,
    heads: int,
    length: int,
    key: Rows,
    value: Rows,
    root: Rows,
    facts: Rows,
    found: Rows,
    orders: int,
) -> None:
    width = root.width + (value.width + WIDTH - 1) // WIDTH * WIDTH
    points, room = floats(scratch), (length + WIDTH - 1) // WIDTH * WIDTH
    rest = points + (length + ROWS) * width
    stack = ints(scratch) + ((length + ROWS + 2) * width + room + TREE_SAMPLE + 2 * WIDTH)
    spare = stack + 2 * _DEPTH
    while True:
        head = take_ticket(ints(counter))
        if head >= heads:
            return
        order, own = ints(orders) + head * length, row_of(facts, head, 0)
        for first in range(0, length, ROWS):
            for r in range(ROWS):
                spare[r] = min(first + r, length - 1)
                fetch(row_of(key, head, first + 2 * ROWS + r), key.width)
            for d in range(0, root.width, WIDTH):
                target, right = points + (first * width + d), row_of(root, head, 0) + d
                gather_product(target, width, row_of(key, head, 0), spare, key.stride, right, root.stride, key.width)
        for token in range(length):
            order[token] = token
            fetch(row_of(value, head, token + 8), value.width)
            for d in range(0, value.width, WIDTH):
                x = load_first(row_of(value, head, token) + d, value.width - d)
                store(points + (token * width + root.width + d), x * own[key.width + value.width])
        stack[0], stack[1], depth = 0, length, 2
        while depth:  # depth first, so that a node's points stay in the cache
            depth -= 2
            start, count = np.int64(stack[depth]), np.int64(stack[depth + 1])
            if count <= WIDTH:
                target = row_of(found, head, start // WIDTH)
                _summarise(target, key, value, head, own, points, width, order + start, count, rest)
                continue
            left = (count + WIDTH - 1) // (2 * WIDTH) * WIDTH
            _halve(points, width, order + start, count, left, rest, spare)
            stack[depth], stack[depth + 1], stack[depth + 2], stack[depth + 3] = start + left, count - left, start, left
            depth += 4
