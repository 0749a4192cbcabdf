"""The backward pass of attention, for any pattern: each block of keys meets a list of the queries that see it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kattn.backends.numba.launching import NO_ROWS, Kernel, Rows, dense, function, inlined, rows
from kattn.backends.numba.matrices import add_row, copy_row, multiply, multiply_transposed, stage, transpose, whole
from kattn.backends.numba.products import BAND
from kattn.backends.numba.tables import fetch, padded, row_of
from kattn.backends.numba.vectors import (
    WIDTH,
    exp2,
    first_lanes,
    floats,
    full,
    ints,
    load,
    load_first,
    store,
    take_ticket,
    total,
    where,
)
from kattn.runtime import LOG2E, fresh

_STRETCH = 512  # queries that stay in the L2 cache with their gradients
RANGES, CHOSEN, UNCHOSEN = range(3)


class Pattern(NamedTuple):
    """Who sees what: as in `Near`; or whole blocks by their bit of `routes`; or single keys where theirs is clear."""

    kind: int = RANGES
    starts: int = 0
    stops: int = 0
    stop: int = 0
    step: int = 0
    first: int = 0
    routes: Rows = NO_ROWS  # [N, words, Lq]


class Side(NamedTuple):
    """Queries with the gradient of their output, or keys with their values; and where their gradients go."""

    tokens: Rows
    vectors: Rows
    notes: Rows  # [.., L, 2]: for a query its log-sum-exp and that one's gradient; for a key its bias and its gradient
    grad_tokens: Rows
    other: Rows  # the queries' output, or the values' gradient
    length: int


def backward(
    queries: tuple[Tensor, ...], keys: tuple[Any, ...], pattern: Pattern, scale: float, grad_query: Tensor | None = None
) -> list[Tensor]:
    """Gradients of query, key, value and bias, in fp32. They are added to a given `grad_query`.

    Args:
        queries: The query [H, Lq, D], its output, its log-sum-exp, and the gradients of those two.
        keys: The key [N, Lk, D], the value, and the bias [N or 1, Lk] or None.
    """
    (query, out, lse, grad_out, grad_lse), (key, value, bias) = queries, keys
    query, out, grad_out, key, value = map(dense, (query, out, grad_out, key, value))
    grads = [fresh(*query.shape) if grad_query is None else grad_query, fresh(*key.shape), fresh(*value.shape)]
    notes, offsets = dense(torch.stack([lse, grad_lse], 2)), key.new_zeros(*key.shape[:2], 2)
    if bias is not None:
        offsets[..., 0] = bias
    sides = (
        Side(rows(query), rows(grad_out), rows(notes), rows(grads[0]), rows(out), query.shape[1]),
        Side(rows(key), rows(value), rows(offsets), rows(grads[1]), rows(grads[2]), key.shape[1]),
    )
    heads, width = len(key), padded(key.shape[2]) + padded(value.shape[2])
    scratch = (5 * width + 4 * WIDTH) * WIDTH + 6 * (_STRETCH + len(query) // heads + WIDTH)
    work = query.numel() * key.shape[1]
    _backward(heads, work, scratch, heads, len(query) // heads, *sides, pattern, scale, int(grad_query is not None))
    return [*grads, offsets[..., 1]]


@inlined
def _lanes(pattern: Pattern, head: int, token: int, block: int) -> Any:
    """The keys of a block that a query sees."""
    if pattern.kind == RANGES:
        start = ints(pattern.starts)[token] if pattern.starts else 0
        stop, at = ints(pattern.stops)[token] if pattern.stops else pattern.stop + pattern.step * token, block * WIDTH
        return np.uint32(first_lanes(stop - at) & (first_lanes(pattern.first - at) | ~first_lanes(start - at)))
    routes, word = pattern.routes, block // WIDTH if pattern.kind == CHOSEN else block
    bits = ints(routes.address)[head * routes.head_stride + word * routes.stride + token]
    return np.uint32(-((bits >> block % WIDTH) & 1) if pattern.kind == CHOSEN else ~bits)


@function
def _meet(
    queries: Side, head: int, group: int, listed: Any, count: int, facts: Any, keys: Any, scale: float, scratch: Any
) -> None:
    """Up to 32 queries meet one block. `listed` has the token, the head within the group and the lanes of each."""
    dim, width = whole(queries.tokens.width), whole(queries.vectors.width)
    key, key_across, value_across, grad_key, grad_value, bias = keys
    query, grad, found = scratch, scratch + WIDTH * dim, scratch + WIDTH * (dim + width)
    weights = found + WIDTH * dim
    grad_logits, height = weights + WIDTH * WIDTH, (count + BAND - 1) // BAND * BAND
    for r in range(height):
        entry = listed + 4 * min(r, count - 1)
        copy_row(query + r * dim, row_of(queries.tokens, head * group + entry[1], entry[0]), queries.tokens.width)
        copy_row(grad + r * width, row_of(queries.vectors, head * group + entry[1], entry[0]), queries.vectors.width)
    multiply(weights, query, dim, key_across, height, queries.tokens.width, WIDTH, False)
    multiply(grad_logits, grad, width, value_across, height, queries.vectors.width, WIDTH, False)
    grad_bias = load(bias + WIDTH)
    for r in range(count):
        entry = listed + 4 * r
        fetch(row_of(queries.grad_tokens, head * group + entry[1], entry[0]), queries.tokens.width)
        logits = load(weights + r * WIDTH) * (scale * LOG2E) + load(bias) - facts[2 * entry[3]]
        x = exp2(where(entry[2], logits, -math.inf))
        y = where(entry[2], x * (load(grad_logits + r * WIDTH) - facts[2 * entry[3] + 1]), 0)
        store(weights + r * WIDTH, x)
        store(grad_logits + r * WIDTH, y)
        grad_bias += y
    store(bias + WIDTH, grad_bias)
    multiply_transposed(grad_value, weights, grad, count, width, True)
    multiply_transposed(grad_key, grad_logits, query, count, dim, True)
    multiply(found, grad_logits, WIDTH, key, height, WIDTH, dim, False)
    for r in range(count):
        target = row_of(queries.grad_tokens, head * group + listed[4 * r + 1], listed[4 * r])
        add_row(target, found + r * dim, queries.tokens.width, scale, True)


@function
def _begin(queries: Side, own: int, token: int, facts: Any, accumulate: int) -> None:
    """Note a query's log-sum-exp in bits, and what the gradients of its logits are measured from."""
    baseline, notes, width = full(0), row_of(queries.notes, own, token), queries.vectors.width
    for d in range(0, width, WIDTH):
        grad, out = row_of(queries.vectors, own, token) + d, row_of(queries.other, own, token) + d
        baseline += load_first(grad, width - d) * load_first(out, width - d)
    facts[0], facts[1] = math.inf if notes[0] == -math.inf else notes[0] * LOG2E, total(baseline) - notes[1]
    if not accumulate:
        for d in range(queries.tokens.width):
            row_of(queries.grad_tokens, own, token)[d] = 0


@Kernel
def _backward(
    counter: int,
    scratch: int,
    heads: int,
    group: int,
    queries: Side,
    keys: Side,
    pattern: Pattern,
    scale: float,
    accumulate: int,
) -> None:
    dim, width, stretch = whole(keys.tokens.width), whole(keys.vectors.width), max(_STRETCH // group, 1)
    key = floats(scratch)
    grad_key, key_across = key + WIDTH * dim, key + 2 * WIDTH * dim
    value_across = key_across + WIDTH * dim
    grad_value, bias = value_across + WIDTH * width, value_across + 2 * WIDTH * width
    rest, used = bias + 2 * WIDTH, (5 * (dim + width) + 3 * WIDTH) * WIDTH
    facts, listed = key + used, ints(scratch) + (used + 2 * stretch * group)
    while True:
        head = take_ticket(ints(counter))
        if head >= heads:
            return
        for begin in range(0, queries.length, stretch):
            end = min(begin + stretch, queries.length)
            for row in range((end - begin) * group):
                _begin(queries, head * group + row % group, begin + row // group, facts + 2 * row, accumulate)
            for first in range(0, keys.length, WIDTH):
                size, count = min(keys.length - first, WIDTH), 0
                if pattern.kind != RANGES or _may_meet(pattern, begin, end, first):
                    for token in range(begin, end):
                        lanes = _lanes(pattern, head, token, first // WIDTH) & first_lanes(size)
                        for member in range(group):
                            entry = listed + 4 * count
                            entry[0], entry[1], entry[2] = token, member, lanes
                            entry[3] = (token - begin) * group + member
                            count += lanes != 0
                if count == 0 and begin:
                    continue
                stage(rest, keys.vectors, head, first, size)
                transpose(value_across, rest, keys.vectors.width)
                stage(key, keys.tokens, head, first, size)
                transpose(key_across, key, keys.tokens.width)
                for d in range(0, WIDTH * dim, WIDTH):
                    store(grad_key + d, 0)
                for d in range(0, WIDTH * width + 2 * WIDTH, WIDTH):  # and the bias with its gradient, which follow
                    store(grad_value + d, 0)
                for j in range(size):
                    bias[j] = row_of(keys.notes, head, first + j)[0] * LOG2E
                block = (key, key_across, value_across, grad_key, grad_value, bias)
                for done in range(0, count, WIDTH):
                    _meet(queries, head, group, listed + 4 * done, min(count - done, WIDTH), facts, block, scale, rest)
                for j in range(size):
                    add_row(
                        row_of(keys.grad_tokens, head, first + j),
                        grad_key + j * dim,
                        keys.tokens.width,
                        scale,
                        begin > 0,
                    )
                    add_row(
                        row_of(keys.other, head, first + j), grad_value + j * width, keys.vectors.width, 1.0, begin > 0
                    )
                    row_of(keys.notes, head, first + j)[1] += bias[WIDTH + j]


@inlined
def _may_meet(pattern: Pattern, begin: int, end: int, first: int) -> bool:
    """Whether any query from `begin` to `end` might see the block at `first`, given that the limits never fall."""
    stop = ints(pattern.stops)[end - 1] if pattern.stops else pattern.stop + pattern.step * (end - 1)
    return first < stop and (first < pattern.first or not pattern.starts or first + WIDTH > ints(pattern.starts)[begin])
