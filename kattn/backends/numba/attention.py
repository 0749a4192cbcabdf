"""The kernel that attends: to a range of near keys for each query, and to far ones through an index."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kattn.backends.numba.launching import NO_ROWS, Kernel, Rows, function, inlined, readable, rows
from kattn.backends.numba.matrices import AHEAD, copy_row, fetch, row_of, write
from kattn.backends.numba.products import ROWS
from kattn.backends.numba.routing import Far, Routes, attend_landmarks, attend_members, threshold_of
from kattn.backends.numba.softmax import LINE, LOWEST, SPAN, Sums, score_blocks, weigh_blocks
from kattn.backends.numba.tables import NO_BLOCKS, Blocks, Layout, Table, blocks_of, encode
from kattn.backends.numba.vectors import (
    WIDTH,
    first_lanes,
    floats,
    ints,
    load,
    padded,
    store,
    store_first,
    take_ticket,
    where,
)
from kattn.runtime import LOG2E

_STRETCH = 2**17  # words of queries and sums that a task keeps in the L2 cache
_TILE_SCRATCH = (2 * LINE + 2 * WIDTH) * ROWS + 3 * 256  # logits, weights, partial sums; a query, zeros, factors
_NO_INDEX = Far(NO_BLOCKS, NO_BLOCKS, NO_BLOCKS, NO_BLOCKS, 0, 0, 0.0, 0, 0, 0, 0, 0, NO_ROWS, NO_ROWS)


class Near(NamedTuple):
    """A query sees the keys below its stop."""

    blocks: Blocks
    stops: int  # the address of an int32 for each query, never falling; or 0 for `stop`, and `step` more for each
    stop: int
    step: int


class Work(NamedTuple):
    heads: int  # of keys
    group: int
    tokens: int
    stretch: int  # tokens to a task
    room: int  # rows of scratch


def attend(
    query: Tensor, table: Table, near: Near, scale: float, out: Tensor | None, notes: Tensor, far: Far = _NO_INDEX
) -> None:
    """For `query` [H, L, D], fills `out` [H, L, Dv], and `notes` [H, L, 2] with each log-sum-exp and count of clusters.

    The log-sum-exps are of the keys less the table's centre. No result depends on how the work is shared out.
    """
    query, layout, heads = readable(query), table.layout, table.words.shape[0]
    group, tokens = query.shape[0] // heads, query.shape[1]
    parts = -(-tokens * group * (layout.depth + layout.width) // _STRETCH)
    if tokens > 64:
        threads = torch.get_num_threads()
        parts += -parts % (threads // math.gcd(threads, heads))
    stretch = -(-tokens // parts)
    room, marks = padded(stretch * group + ROWS), padded(far.landmarks.length)
    scratch = room * (layout.depth + layout.width + marks // WIDTH + 8) + 2 * ROWS * marks + _TILE_SCRATCH + 4 * WIDTH
    work = heads * max(group * tokens, ROWS) * (near.blocks.length + marks + far.members.length) * layout.width
    results = (NO_ROWS if out is None else rows(out), rows(notes))
    sizes = Work(heads, group, tokens, stretch, room)
    _attend(heads * parts, work, scratch, layout, sizes, rows(query), scale, near, far, rows(table.centres), *results)


@function
def _attend_range(layout: Layout, sums: Sums, numbers: Any, count: int, keys: Any, stops: Any) -> None:
    for span in range(0, stops[count - 1], LINE):
        for tile in range(0, count, ROWS):
            last = min(tile + ROWS, count) - 1
            blocks = min((stops[last] - span + WIDTH - 1) // WIDTH, SPAN)
            if blocks <= 0:
                continue
            block = keys + span // WIDTH * layout.size
            sums.ahead[0] = SPAN * layout.size if tile + ROWS >= count else 0
            score_blocks(layout, sums, numbers + tile, block, blocks, sums.logits, LINE)
            if span + blocks * WIDTH > stops[tile]:
                for r in range(ROWS):
                    for j in range(0, blocks * WIDTH, WIDTH):
                        seen, logits = first_lanes(stops[min(tile + r, last)] - span - j), sums.logits + (r * LINE + j)
                        store(logits, where(seen, load(logits), -math.inf))
            weigh_blocks(layout, sums, numbers + tile, block, blocks, sums.logits, LINE)


@inlined
def _carve(scratch: int, layout: Layout, room: int, marks: int) -> Any:
    outs = floats(scratch)
    queries = outs + room * layout.width
    each = queries + room * layout.depth
    logits = each + 3 * room
    weights = logits + ROWS * LINE
    partial = weights + ROWS * LINE
    landmarks = partial + 2 * ROWS * WIDTH
    staging = landmarks + 2 * ROWS * marks
    words = room * (layout.width + layout.depth + 3) + 2 * ROWS * marks + _TILE_SCRATCH
    sums = Sums(
        queries,
        each,
        each + room,
        each + 2 * room,
        outs,
        logits,
        weights,
        partial,
        staging + 2 * 256,
        ints(scratch) + (words - 1),
    )
    numbers = ints(scratch) + words
    chosen = numbers + (4 + marks // WIDTH) * room
    routes = Routes(landmarks, landmarks + ROWS * marks, numbers + 4 * room, room, numbers + 2 * room, chosen)
    return sums, routes, staging, numbers, numbers + room, numbers + 3 * room


@Kernel
def _attend(
    counter: int,
    scratch: int,
    layout: Layout,
    work: Work,
    query: Rows,
    scale: float,
    near: Near,
    far: Far,
    centres: Rows,
    out: Rows,
    notes: Rows,
) -> None:
    marks, group = padded(far.landmarks.length), work.group
    sums, routes, staging, numbers, stops, tokens = _carve(scratch, layout, work.room, marks)
    for d in range(256, 512, WIDTH):
        store(staging + d, 0)
    parts = (work.tokens + work.stretch - 1) // work.stretch
    while True:
        task = take_ticket(ints(counter))
        if task >= work.heads * parts:
            return
        head, begin = task % work.heads, (parts - 1 - task // work.heads) * work.stretch  # the longest first
        count = min(work.stretch, work.tokens - begin) * group
        is_exact = far.most >= far.landmarks.length and not far.routes.address
        for row in range(count + ROWS):  # with spare rows, to fill tiles
            real = min(row, count - 1)
            token = begin + real // group
            source = row_of(query, head * group + real % group, token)
            fetch(source + AHEAD * query.stride, query.width >> query.is_bf16)
            if query.is_bf16:
                copy_row(staging, query, source)
                source = staging
            sums.query_scales[row] = (
                encode(staging, source, staging + 256, query.width, layout.is_narrow) * scale * LOG2E
            )
            for d in range(0, layout.depth, WIDTH):
                store_first(sums.queries + (row * layout.depth + d), load(staging + d), layout.depth - d)
            for d in range(0, layout.width, WIDTH):
                store(sums.outs + (row * layout.width + d), 0)
            sums.levels[row], sums.totals[row], numbers[row] = LOWEST, 0, row
            stops[row] = ints(near.stops)[token] if near.stops else near.stop + near.step * token
            routes.counts[row], tokens[row] = far.landmarks.length, token
            is_exact = is_exact and (marks == 0 or threshold_of(far, head, token) == -math.inf)
        _attend_range(layout, sums, numbers, count, blocks_of(near.blocks, head), stops)
        if is_exact:
            for row in range(count):
                stops[row] = far.members.length
            _attend_range(layout, sums, numbers, count, blocks_of(far.members, head), stops)
        else:
            sums.ahead[0] = layout.size
            for tile in range(0, count, ROWS):
                attend_landmarks(layout, sums, routes, far, head, numbers + tile, tokens)
            if far.routes.address:
                for word in range(marks // WIDTH):
                    bits = ints(far.routes.address) + (head * far.routes.head_stride + word * far.routes.stride + begin)
                    for row in range(count):
                        bits[row] = routes.bits[word * routes.stride + row]
                continue
            attend_members(layout, sums, routes, far, head, count)
        for row in range(count):
            own, token, weight = head * group + row % group, begin + row // group, sums.totals[row]
            fetch(row_of(out, own, token + AHEAD), out.width >> out.is_bf16)
            share = np.float32(1) / weight if weight != 0 else np.float32(0)
            for d in range(0, out.width, WIDTH):
                x = load(sums.outs + (row * layout.width + d)) * share + load(row_of(centres, head, 1) + d)
                write(out, row_of(out, own, token), d, x)
            row_of(notes, own, token)[0] = (sums.levels[row] + np.log2(weight)) / LOG2E
            row_of(notes, own, token)[1] = routes.counts[row]
