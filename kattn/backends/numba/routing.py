"""Attention to an index: landmarks for the clusters that a query can do without, and the keys of the others."""

import math
from typing import Any, NamedTuple

import numpy as np

from kattn.backends.index import SCOUTED
from kattn.backends.numba.launching import Rows, function, inlined
from kattn.backends.numba.matrices import row_of
from kattn.backends.numba.products import ROWS, row_totals
from kattn.backends.numba.softmax import LINE, Sums, raise_level, score, score_blocks, weigh, weigh_blocks
from kattn.backends.numba.tables import Blocks, Layout, blocks_of
from kattn.backends.numba.vectors import (
    WIDTH,
    count_bits,
    exp2,
    first_lanes,
    floats,
    full,
    ints,
    load,
    load_first,
    lowest_bit,
    maximum,
    peak,
    prefetch,
    store,
    total,
    where,
    with_bit,
)
from kattn.runtime import LOG2E

_BISECTIONS = 32


class Far(NamedTuple):
    """An `Index`, and how to route to it."""

    members: Blocks
    landmarks: Blocks
    gauge: Blocks
    scouts: Blocks
    labels: int
    risk: int
    strange: float
    thresholds: int  # their address
    threshold_head_stride: int
    threshold_stride: int
    most: int  # clusters for a query
    places: int
    other_lse: Rows
    routes: Rows  # if it has an address, they are written there and nothing is attended


class Routes(NamedTuple):
    """Pointers to scratch."""

    logits: Any  # [ROWS, landmarks]
    scores: Any  # the same
    bits: Any  # [landmarks / 32, stride]: for each row, the clusters that it sees exactly
    stride: int
    counts: Any  # for each row, how many those are
    chosen: Any  # a list of rows


@inlined
def threshold_of(far: Far, head: int, token: int) -> Any:
    return floats(far.thresholds)[head * far.threshold_head_stride + token * far.threshold_stride]


@inlined
def _count_above(scores: Any, count: int, cut: Any) -> int:
    found = 0
    for j in range(0, count, WIDTH):
        found += count_bits(load(scores + j) > cut)
    return found


@function
def cut_for(scores: Any, count: int, most: int, low: Any) -> Any:
    """The least number from `low` on, give or take, that at most `most` of the scores exceed."""
    top = full(low)
    for j in range(0, count, WIDTH):
        top = maximum(load(scores + j), top)
    high = peak(top)
    for _ in range(_BISECTIONS):
        middle = (low + high) * np.float32(0.5)
        found = _count_above(scores, count, middle)
        if found == most:
            return middle
        low, high = (middle, high) if found > most else (low, middle)
    return high


@function
def _scout(layout: Layout, sums: Sums, routes: Routes, far: Far, head: int, rows: Any, tokens: Any) -> None:
    """Raise the scores of the clusters whose scouts matter, and the rows' estimates of their weight."""
    last, stride = (far.scouts.length - 1) // WIDTH, (far.landmarks.length + WIDTH - 1) // WIDTH * WIDTH
    gaps, estimates, homes = sums.factors, sums.factors + WIDTH, routes.chosen
    for r in range(ROWS):
        homes[r] = ints(far.places)[tokens[rows[r]]] // WIDTH if far.places else -SCOUTED
    b = 0
    while b <= last:
        block, following = blocks_of(far.scouts, head) + b * layout.size, max(last, b + 1)
        score_blocks(layout, sums, rows, block, 1, sums.logits, LINE)
        labels = ints(far.labels) + (head * far.scouts.length + b * WIDTH)
        for r in range(ROWS):
            if b < homes[r] + SCOUTED:
                following = min(following, max(homes[r] - SCOUTED, b + 1))
            if b == 0 or b == last or abs(b - homes[r]) <= SCOUTED:
                x, scores = (
                    where(first_lanes(far.scouts.length - b * WIDTH), load(sums.logits + r * LINE), -math.inf),
                    routes.scores + r * stride,
                )
                plain = x - load(block + (layout.scales + WIDTH))
                if plain > estimates[r]:
                    estimates[r] = peak(plain)
                lanes = x > gaps[r] + estimates[r]
                while lanes:
                    j = lowest_bit(lanes)
                    scores[labels[j]] = max(scores[labels[j]], sums.logits[r * LINE + j])
                    lanes &= lanes - np.uint32(1)
        b = following


@function
def attend_landmarks(layout: Layout, sums: Sums, routes: Routes, far: Far, head: int, rows: Any, tokens: Any) -> None:
    """Route a tile of rows, and add the landmarks that stay."""
    count = far.landmarks.length
    blocks, marks = (count + WIDTH - 1) // WIDTH, blocks_of(far.landmarks, head)
    stride, risk = blocks * WIDTH, floats(far.risk) + 3 * head * count
    gaps, estimates = sums.factors, sums.factors + WIDTH  # a row's cut is the sum of the two
    store(gaps, 0)
    for b in range((far.gauge.length + WIDTH - 1) // WIDTH):
        score_blocks(layout, sums, rows, blocks_of(far.gauge, head) + b * layout.size, 1, sums.logits, WIDTH)
        for r in range(ROWS):
            store(sums.logits + r * WIDTH, load(sums.logits + r * WIDTH) * load(sums.logits + r * WIDTH))
        store(gaps, load(gaps) + row_totals(sums.logits))
    score_blocks(layout, sums, rows, marks, blocks, routes.logits, stride)
    for r in range(ROWS):
        row, logits, u = rows[r], routes.logits + r * stride, np.sqrt(gaps[r]) * np.float32(1 / LOG2E)
        last = logits + (stride - WIDTH)
        store(last, where(first_lanes(count - stride + WIDTH), load(last), -math.inf))
        raise_level(sums, layout.width, row, logits, stride)
        weight = full(0)
        for j in range(0, stride, WIDTH):
            x, left = load(logits + j), count - j
            weight += exp2(x - sums.levels[row])
            doubt = (load_first(risk + (2 * count + j), left) * u + load_first(risk + (count + j), left)) * u
            store(routes.scores + (r * stride + j), (doubt + load_first(risk + j, left)) * LOG2E + x)
        estimates[r] = sums.levels[row] + np.log2(sums.totals[row] + total(weight))
        if far.other_lse.address:
            estimates[r] = np.logaddexp2(estimates[r], row_of(far.other_lse, head, tokens[row])[0] * np.float32(LOG2E))
        gaps[r] = -math.inf if u > far.strange else threshold_of(far, head, tokens[row]) * LOG2E
    _scout(layout, sums, routes, far, head, rows, tokens)
    for r in range(ROWS):
        row, logits, scores, cut = (
            rows[r],
            routes.logits + r * stride,
            routes.scores + r * stride,
            gaps[r] + estimates[r],
        )
        if far.most < count and _count_above(scores, stride, cut) > far.most:
            cut = cut_for(scores, stride, far.most, max(cut, sums.levels[row] - np.float32(1000)))
        chosen = 0
        for b in range(blocks):
            lanes = load(scores + b * WIDTH) > cut
            routes.bits[b * routes.stride + row] = lanes
            chosen += count_bits(lanes)
            store(logits + b * WIDTH, where(lanes, -math.inf, load(logits + b * WIDTH)))
        routes.counts[row] = chosen
    if not far.routes.address:
        weigh_blocks(layout, sums, rows, marks, blocks, routes.logits, stride)


@inlined
def _list_rows(routes: Routes, cluster: int, count: int) -> int:
    found, bits = 0, routes.bits + cluster // WIDTH * routes.stride
    for first in range(0, count, WIDTH):
        lanes = with_bit(bits + first, cluster % WIDTH) & first_lanes(count - first)
        stop = found + count_bits(lanes)
        while True:
            for j in range(4):  # past the end if need be, which is cheaper than a branch for each
                routes.chosen[found + j] = first + lowest_bit(lanes)
                lanes &= lanes - np.uint32(1)
            found += 4
            if found >= stop:
                break
        found = stop
    for j in range(2 * ROWS):
        routes.chosen[found + j] = count
    return found


@inlined
def _next_chosen(routes: Routes, cluster: int, clusters: int, count: int) -> int:
    """A guess, which is right when there are few rows. That is when waiting for memory would dominate."""
    for later in range(cluster + 1, clusters):
        if count > WIDTH or with_bit(routes.bits + later // WIDTH * routes.stride, later % WIDTH) & first_lanes(count):
            return later
    return cluster


@function
def attend_members(layout: Layout, sums: Sums, routes: Routes, far: Far, head: int, count: int) -> None:
    """Add each cluster to the rows that chose it. Row `count` is a spare, to fill tiles."""
    for cluster in range(far.landmarks.length):
        block, size = blocks_of(far.members, head) + cluster * layout.size, far.members.length - cluster * WIDTH
        for first in range(0, _list_rows(routes, cluster, count), ROWS):
            rows = routes.chosen + first
            if first == 0:
                sums.ahead[0] = (_next_chosen(routes, cluster, far.landmarks.length, count) - cluster) * layout.size
            for r in range(ROWS):
                prefetch(sums.queries + rows[ROWS + r] * layout.depth)
                prefetch(sums.queries + (rows[ROWS + r] * layout.depth + 16))
            score(layout, sums, rows, block, sums.logits, LINE)
            if size < WIDTH:
                for r in range(ROWS):
                    store(sums.logits + r * LINE, where(first_lanes(size), load(sums.logits + r * LINE), -math.inf))
            weigh(layout, sums, rows, block, 1, sums.logits, LINE)
