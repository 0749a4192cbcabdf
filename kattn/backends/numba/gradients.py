"""The backward pass of attention, for any pattern: each block of keys meets a list of the queries that see it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kattn.backends.numba.launching import NO_ROWS, Kernel, Rows, dense, function, inlined, readable, rows
from kattn.backends.numba.matrices import (
    AHEAD,
    add_row,
    clear,
    copy_row,
    fetch,
    multiply,
    multiply_transposed,
    read,
    row_of,
    stage,
    transpose,
)
from kattn.backends.numba.products import BAND
from kattn.backends.numba.vectors import (
    WIDTH,
    exp2,
    first_lanes,
    floats,
    full,
    ints,
    load,
    padded,
    store,
    take_ticket,
    total,
    where,
)
from kattn.runtime import LOG2E

STRETCH = 512  # queries that stay in the L2 cache with their gradients
RANGES, CHOSEN, UNCHOSEN = range(3)


class Pattern(NamedTuple):
    """Who sees what: a range of keys; whole blocks by their bit of `routes`; or single keys where theirs is clear."""

    kind: int = RANGES
    stop: int = 0  # as in `Near`
    step: int = 0
    limits: Rows = NO_ROWS  # or else [N, 2, Lq]: the starts and the stops of a band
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


class _Stretch(NamedTuple):
    """Pointers to scratch, with a row for each query of the stretch."""

    queries: Any
    grad_outs: Any
    grads: Any
    facts: Any  # its log-sum-exp in bits, and what the gradients of its logits are measured from


def backward(
    queries: Sequence[Tensor],
    keys: Sequence[Any],
    grads: Sequence[Tensor],
    pattern: Pattern,
    scale: float,
    *,
    accumulate: bool = False,
) -> Tensor:
    """Returns the gradient of the bias.

    Args:
        queries: The query [H, Lq, D], its output, its log-sum-exp, and the gradients of those two.
        keys: The key [N, Lk, D], the value, and the bias [N or 1, Lk] or None.
        grads: Where those of query, key and value go. The last two are added to for each `STRETCH` of queries.
        accumulate: Add to the query's.
    """
    (query, out, lse, grad_out, grad_lse), (key, value, bias) = queries, keys
    query, out, grad_out, key, value = map(readable, (query, out, grad_out, key, value))
    notes = dense(torch.stack([lse, grad_lse], 2))
    offsets = notes.new_zeros(*key.shape[:2], 2)
    if bias is not None:
        offsets[..., 0] = bias
    sides = (
        Side(rows(query), rows(grad_out), rows(notes), rows(grads[0]), rows(out), query.shape[1]),
        Side(rows(key), rows(value), rows(offsets), rows(grads[1]), rows(grads[2]), key.shape[1]),
    )
    heads, group, width = len(key), len(query) // len(key), padded(key.shape[2]) + padded(value.shape[2])
    stretch = min(max(STRETCH // group, 1), query.shape[1])
    room = padded(stretch * group + BAND)
    scratch = (5 * width + 4 * WIDTH) * WIDTH + room * (2 * width + 4)
    work = query.numel() * key.shape[1]
    _backward(heads, work, scratch, heads, group, stretch, room, *sides, pattern, scale, int(accumulate))
    return offsets[..., 1]


@inlined
def _limits(pattern: Pattern, head: int, token: int) -> Any:
    if not pattern.limits.address:
        return 0, pattern.stop + pattern.step * token
    starts = ints(pattern.limits.address) + head * pattern.limits.head_stride
    return np.int64(starts[token]), np.int64(starts[pattern.limits.stride + token])


@inlined
def _lanes(pattern: Pattern, head: int, token: int, block: int) -> Any:
    """The keys of a block that a query sees."""
    if pattern.kind == RANGES:
        (start, stop), at = _limits(pattern, head, token), block * WIDTH
        return np.uint32(first_lanes(stop - at) & (first_lanes(pattern.first - at) | ~first_lanes(start - at)))
    routes, word = pattern.routes, block // WIDTH if pattern.kind == CHOSEN else block
    bits = ints(routes.address)[head * routes.head_stride + word * routes.stride + token]
    return np.uint32(-((bits >> block % WIDTH) & 1) if pattern.kind == CHOSEN else ~bits)


@inlined
def _may_meet(pattern: Pattern, head: int, begin: int, end: int, first: int) -> bool:
    """Whether any query from `begin` to `end` might see the block at `first`, given that the limits never fall."""
    start, stop = _limits(pattern, head, begin)[0], _limits(pattern, head, end - 1)[1]
    return pattern.kind != RANGES or (first < stop and (first < pattern.first or first + WIDTH > start))


@function
def _meet(queries: Side, held: _Stretch, listed: Any, count: int, keys: Any, scale: float, scratch: Any) -> None:
    """Up to 32 queries meet one block. `listed` has the row and the lanes of each."""
    dim, width = padded(queries.tokens.width), padded(queries.vectors.width)
    key, key_across, value_across, grad_key, grad_value, bias = keys
    query, grad, found = scratch, scratch + WIDTH * dim, scratch + WIDTH * (dim + width)
    weights = found + WIDTH * dim
    grad_logits, height = weights + WIDTH * WIDTH, (count + BAND - 1) // BAND * BAND
    is_run = listed[2 * count - 2] - listed[0] == count - 1
    if is_run:
        query, grad, found = (
            held.queries + listed[0] * dim,
            held.grad_outs + listed[0] * width,
            held.grads + listed[0] * dim,
        )
    else:
        for r in range(height):
            row = listed[2 * min(r, count - 1)]
            for d in range(0, dim, WIDTH):
                store(query + (r * dim + d), load(held.queries + (row * dim + d)))
            for d in range(0, width, WIDTH):
                store(grad + (r * width + d), load(held.grad_outs + (row * width + d)))
    multiply(weights, query, dim, key_across, height, queries.tokens.width, WIDTH, False)
    multiply(grad_logits, grad, width, value_across, height, queries.vectors.width, WIDTH, False)
    grad_bias = load(bias + WIDTH)
    for r in range(count):
        row, lanes = listed[2 * r], listed[2 * r + 1]
        if not is_run:
            fetch(held.grads + row * dim, dim)
        logits = load(weights + r * WIDTH) * (scale * LOG2E) + load(bias) - held.facts[2 * row]
        x = exp2(where(lanes, logits, -math.inf))
        y = where(lanes, x * (load(grad_logits + r * WIDTH) - held.facts[2 * row + 1]), 0)
        store(weights + r * WIDTH, x)
        store(grad_logits + r * WIDTH, y)
        grad_bias += y
    store(bias + WIDTH, grad_bias)
    clear(grad_logits + count * WIDTH, (height - count) * WIDTH)
    multiply_transposed(grad_value, weights, grad, count, width, True)
    multiply_transposed(grad_key, grad_logits, query, count, dim, True)
    multiply(found, grad_logits, WIDTH, key, height, WIDTH, dim, is_run)
    for r in range(0 if is_run else count):
        target = held.grads + listed[2 * r] * dim
        for d in range(0, dim, WIDTH):
            store(target + d, load(target + d) + load(found + (r * dim + d)))


@function
def _hold(queries: Side, own: int, token: int, held: _Stretch, row: int) -> None:
    dim, width, notes = padded(queries.tokens.width), padded(queries.vectors.width), row_of(queries.notes, own, token)
    for x in (queries.tokens, queries.vectors, queries.other):
        fetch(row_of(x, own, token + AHEAD), x.width >> x.is_bf16)
    copy_row(held.queries + row * dim, queries.tokens, row_of(queries.tokens, own, token))
    copy_row(held.grad_outs + row * width, queries.vectors, row_of(queries.vectors, own, token))
    clear(held.grads + row * dim, dim)
    baseline = full(0)
    for d in range(0, width, WIDTH):
        baseline += load(held.grad_outs + (row * width + d)) * read(queries.other, row_of(queries.other, own, token), d)
    held.facts[2 * row] = math.inf if notes[0] == -math.inf else notes[0] * LOG2E
    held.facts[2 * row + 1] = total(baseline) - notes[1]


@Kernel
def _backward(
    counter: int,
    scratch: int,
    heads: int,
    group: int,
    stretch: int,
    room: int,
    queries: Side,
    keys: Side,
    pattern: Pattern,
    scale: float,
    accumulate: int,
) -> None:
    dim, width = padded(keys.tokens.width), padded(keys.vectors.width)
    key = floats(scratch)
    key_across, grad_key = key + WIDTH * dim, key + 2 * WIDTH * dim
    grad_value = grad_key + WIDTH * dim
    bias = grad_value + WIDTH * width
    value_across = bias + 2 * WIDTH
    rest, used = value_across + WIDTH * width, (5 * (dim + width) + 4 * WIDTH) * WIDTH
    staged = key + used
    held = _Stretch(staged, staged + room * dim, staged + room * (dim + width), staged + room * (2 * dim + width))
    listed = ints(scratch) + (used + room * (2 * dim + width + 2))
    clear(staged, room * (2 * dim + width))  # the products run over into spare rows, where stray bits would be slow
    while True:
        head = take_ticket(ints(counter))
        if head >= heads:
            return
        for begin in range(0, queries.length, stretch):
            end = min(begin + stretch, queries.length)
            for token in range(begin, end):
                for member in range(group):
                    _hold(queries, head * group + member, token, held, (token - begin) * group + member)
            for first in range(0, keys.length, WIDTH):
                size, count = min(keys.length - first, WIDTH), 0
                for token in range(begin, end if _may_meet(pattern, head, begin, end, first) else begin):
                    lanes = _lanes(pattern, head, token, first // WIDTH) & first_lanes(size)
                    for member in range(group):
                        listed[2 * count], listed[2 * count + 1] = (token - begin) * group + member, lanes
                        count += lanes != 0
                if count == 0 and begin:
                    continue
                stage(rest, keys.vectors, head, first, size)
                transpose(value_across, rest, keys.vectors.width)
                stage(key, keys.tokens, head, first, size)
                transpose(key_across, key, keys.tokens.width)
                clear(grad_key, WIDTH * (dim + width + 2))  # and what follows, up to the gradient of the bias
                for j in range(size):
                    bias[j] = row_of(keys.notes, head, first + j)[0] * LOG2E
                    for x in (keys.grad_tokens, keys.other):
                        fetch(row_of(x, head, first + j), x.width >> x.is_bf16)
                block = (key, key_across, value_across, grad_key, grad_value, bias)
                for done in range(0, count, WIDTH):
                    _meet(queries, held, listed + 2 * done, min(count - done, WIDTH), block, scale, rest)
                for j in range(size):
                    place = first + j
                    add_row(
                        keys.grad_tokens, row_of(keys.grad_tokens, head, place), grad_key + j * dim, scale, begin > 0
                    )
                    add_row(keys.other, row_of(keys.other, head, place), grad_value + j * width, 1.0, begin > 0)
                    row_of(keys.notes, head, place)[1] += bias[WIDTH + j]
            for token in range(begin, end):
                for member in range(group):
                    target, row = (
                        row_of(queries.grad_tokens, head * group + member, token),
                        (token - begin) * group + member,
                    )
                    add_row(queries.grad_tokens, target, held.grads + row * dim, scale, accumulate != 0)
