"""Attention with few queries, few keys or a band. The queries lie along the lanes, so the keys need no packing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from kattn.backends.numba.launching import NO_ROWS, Kernel, Rows, dense, function, inlined, readable, rows
from kattn.backends.numba.matrices import add_row, clear, multiply, product, row_of, stage, transpose
from kattn.backends.numba.products import transpose_square
from kattn.backends.numba.softmax import LOWEST
from kattn.backends.numba.vectors import (
    WIDTH,
    above,
    exp2,
    first_lanes,
    floats,
    full,
    ints,
    load,
    maximum,
    padded,
    store,
    take_ticket,
    total,
    where,
)
from kattn.runtime import LOG2E

_QUERIES, _KEYS = 4 * WIDTH, 2 * WIDTH  # to a task, and to a step of it


class _Work(NamedTuple):
    heads: int  # of queries
    group: int
    tokens: int  # queries to a head
    length: int  # keys
    limits: int  # an address, or 0
    first: int


def attend(
    tensors: Sequence[Any], scale: float, out: Tensor, lse: Tensor, limits: Tensor | None = None, first: int = 0
) -> None:
    """Fills `out` [H, Lq, Dv] and `lse` [H, Lq].

    Args:
        tensors: The query [H, Lq, D], the key [N, Lk, D], the value, and the bias [N, Lk] or None.
        limits: For a band, the starts and the stops of `banded`, as dense int32 [N, 2, Lq]. So too `first`.
    """
    query, key, value = map(readable, tensors[:3])
    bias = None if tensors[3] is None else dense(tensors[3][..., None])
    (heads, count, dim), length = query.shape, key.shape[1]
    work = _Work(heads, heads // len(key), count, length, 0 if limits is None else limits.data_ptr(), first)
    scratch = (_QUERIES + _KEYS) * (padded(dim) + padded(value.shape[2]) + WIDTH + 2)
    sides = *map(rows, (query, key, value)), NO_ROWS if bias is None else rows(bias), rows(out), rows(lse[..., None])
    _attend(heads * -(-count // _QUERIES), query.numel() * length, scratch, work, scale, *sides)


@function
def _weigh(logits: Any, bias: Any, count: int, scale: float, state: Any, width: int) -> None:
    """Turn [count, 32] products into weights. `state` is the lanes' levels, then their totals, then their sums."""
    old = load(state)
    level = old
    for j in range(count):
        x = load(logits + j * WIDTH) * scale + bias[j]
        store(logits + j * WIDTH, x)
        level = maximum(x, level)
    if level > old:
        fade = where(level > old, exp2(old - level), 1)
        store(state, level)
        for d in range(WIDTH, (width + 2) * WIDTH, WIDTH):
            store(state + d, load(state + d) * fade)
    weight = full(0)
    for j in range(0, count * WIDTH, WIDTH):
        x = exp2(load(logits + j) - level)
        store(logits + j, x)
        weight += x
    store(state + WIDTH, load(state + WIDTH) + weight)


@inlined
def _is_finite(x: Any, words: int) -> bool:
    poison = full(0)
    for d in range(0, words, WIDTH):
        poison += load(x + d) * 0
    return total(poison) == 0


@function
def _confine(keys: Any, values: Any, size: int, dim: int, width: int) -> None:
    """Move the blame for a value that is not finite to its key, which queries outside the band can ignore."""
    if not _is_finite(values, size * width):
        for j in range(size):
            if not _is_finite(values + j * width, width):
                clear(values + j * width, width)
                keys[j * dim] = math.nan


@function
def _hide(logits: Any, starts: Any, stops: Any, lanes: int, low: int, high: int, first: int) -> None:
    """For the keys from `low` to `high`, and the limits of `lanes` queries."""
    if low < starts[lanes - 1] or high > stops[0]:
        for j in range(low, high):
            seen = above(stops, j, lanes) & (first_lanes(lanes) if j < first else ~above(starts, j, lanes))
            store(logits + (j - low) * WIDTH, where(seen, load(logits + (j - low) * WIDTH), -math.inf))


@Kernel
def _attend(
    counter: int,
    scratch: int,
    work: _Work,
    scale: float,
    query: Rows,
    key: Rows,
    value: Rows,
    bias: Rows,
    out: Rows,
    lse: Rows,
) -> None:
    dim, width, parts = padded(key.width), padded(value.width), (work.tokens + _QUERIES - 1) // _QUERIES
    keys = floats(scratch)
    values = keys + _KEYS * dim
    logits = values + _KEYS * width
    offsets = logits + _KEYS * WIDTH
    queries = offsets + _KEYS
    states = queries + _QUERIES * dim
    while True:
        task = take_ticket(ints(counter))
        if task >= work.heads * parts:
            return
        own, begin = task // parts, task % parts * _QUERIES
        head, mine = own // work.group, min(work.tokens - begin, _QUERIES)
        starts = ints(work.limits) + (2 * head * work.tokens + begin)
        stops = starts + work.tokens
        clear(states, padded(mine) * (width + 2))
        for i in range(0, mine, WIDTH):
            stage(keys, query, own, begin + i, mine - i)
            transpose(queries + i * dim, keys, dim)
            store(states + i * (width + 2), LOWEST)
        end = stops[mine - 1] if work.limits else work.length
        for step in range(0, end, _KEYS):
            if work.limits and step >= work.first and step + _KEYS <= starts[0]:
                continue
            size = min(end - step, _KEYS)
            for j in range(0, size, WIDTH):
                stage(keys + j * dim, key, head, step + j, size - j)
                stage(values + j * width, value, head, step + j, size - j)
            for j in range(size):
                offsets[j] = row_of(bias, head, step + j)[0] * LOG2E if bias.address else 0
            if work.limits:
                _confine(keys, values, size, dim, width)
            for i in range(0, mine, WIDTH):
                state, lanes, low, high = states + i * (width + 2), min(mine - i, WIDTH), 0, size
                if work.limits:
                    high = min(stops[i + lanes - 1] - step, size)
                    if step >= work.first:
                        low = max(starts[i] - step, 0)
                    elif step + size <= starts[i]:
                        high = min(high, work.first - step)
                if low < high:
                    multiply(logits, keys + low * dim, dim, queries + i * dim, high - low, key.width, WIDTH, False)
                    if work.limits:
                        _hide(logits, starts + i, stops + i, lanes, step + low, step + high, work.first)
                    _weigh(logits, offsets + low, high - low, scale * LOG2E, state, width)
                    product(
                        state + 2 * WIDTH, values + low * width, 1, width, logits, value.width, high - low, WIDTH, True
                    )
        for i in range(0, mine, WIDTH):
            state = states + i * (width + 2)
            for d in range(0, width, WIDTH):
                transpose_square(values + d, width, state + (d + 2) * WIDTH, WIDTH)
            for j in range(min(mine - i, WIDTH)):
                weight, token = state[WIDTH + j], begin + i + j
                add_row(out, row_of(out, own, token), values + j * width, 1 / weight if weight != 0 else 0.0, False)
                row_of(lse, own, token)[0] = (state[j] + np.log2(weight)) / LOG2E
