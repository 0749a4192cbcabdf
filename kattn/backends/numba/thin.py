"""Attention with few queries or few keys. The queries lie along the lanes, so the keys need no packing."""

from typing import Any

import numpy as np
from torch import Tensor

from kattn.backends.numba.launching import NO_ROWS, Kernel, Rows, dense, function, readable, rows
from kattn.backends.numba.matrices import add_row, clear, multiply, product, row_of, stage, transpose
from kattn.backends.numba.products import transpose_square
from kattn.backends.numba.softmax import LOWEST
from kattn.backends.numba.vectors import (
    WIDTH,
    exp2,
    floats,
    full,
    ints,
    load,
    maximum,
    padded,
    store,
    take_ticket,
    where,
)
from kattn.runtime import LOG2E

_QUERIES, _KEYS = 4 * WIDTH, 2 * WIDTH  # to a task, and to a step of it


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, out: Tensor, lse: Tensor
) -> None:
    """For `query` [N, Lq, D], keys [N, Lk, D] and `bias` [N, Lk], fills `out` [N, Lq, Dv] and `lse` [N, Lq]."""
    query, key, value = map(readable, (query, key, value))
    bias = None if bias is None else dense(bias[..., None])
    (heads, count, dim), length = query.shape, key.shape[1]
    scratch = (_QUERIES + _KEYS) * (padded(dim) + padded(value.shape[2]) + WIDTH + 2)
    tensors = *map(rows, (query, key, value)), NO_ROWS if bias is None else rows(bias), rows(out), rows(lse[..., None])
    _attend(heads * -(-count // _QUERIES), query.numel() * length, scratch, heads, count, length, scale, *tensors)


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


@Kernel
def _attend(
    counter: int,
    scratch: int,
    heads: int,
    count: int,
    length: int,
    scale: float,
    query: Rows,
    key: Rows,
    value: Rows,
    bias: Rows,
    out: Rows,
    lse: Rows,
) -> None:
    dim, width, parts = padded(key.width), padded(value.width), (count + _QUERIES - 1) // _QUERIES
    keys = floats(scratch)
    values = keys + _KEYS * dim
    logits = values + _KEYS * width
    offsets = logits + _KEYS * WIDTH
    queries = offsets + _KEYS
    states = queries + _QUERIES * dim
    while True:
        task = take_ticket(ints(counter))
        if task >= heads * parts:
            return
        head, begin = task // parts, task % parts * _QUERIES
        mine = min(count - begin, _QUERIES)
        clear(states, padded(mine) * (width + 2))
        for i in range(0, mine, WIDTH):
            stage(keys, query, head, begin + i, mine - i)
            transpose(queries + i * dim, keys, dim)
            store(states + i * (width + 2), LOWEST)
        for first in range(0, length, _KEYS):
            size = min(length - first, _KEYS)
            for j in range(0, size, WIDTH):
                stage(keys + j * dim, key, head, first + j, size - j)
                stage(values + j * width, value, head, first + j, size - j)
            for j in range(size):
                offsets[j] = row_of(bias, head, first + j)[0] * LOG2E if bias.address else 0
            for i in range(0, mine, WIDTH):
                state = states + i * (width + 2)
                multiply(logits, keys, dim, queries + i * dim, size, key.width, WIDTH, False)
                _weigh(logits, offsets, size, scale * LOG2E, state, width)
                product(state + 2 * WIDTH, values, 1, width, logits, value.width, size, WIDTH, True)
        for i in range(0, mine, WIDTH):
            state = states + i * (width + 2)
            for d in range(0, width, WIDTH):
                transpose_square(values + d, width, state + (d + 2) * WIDTH, WIDTH)
            for j in range(min(mine - i, WIDTH)):
                weight, token = state[WIDTH + j], begin + i + j
                add_row(out, row_of(out, head, token), values + j * width, 1 / weight if weight != 0 else 0.0, False)
                row_of(lse, head, token)[0] = (state[j] + np.log2(weight)) / LOG2E
