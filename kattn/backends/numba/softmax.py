"""Running softmax sums for a stretch of queries, which take in blocks of keys a tile of rows at a time.

Logits are in bits. A row's sums are in units of 2 ** level, and its level is a logit that it has met.
"""

from typing import Any, NamedTuple

from kattn.backends.numba.launching import function, inlined
from kattn.backends.numba.products import ROWS, row_peaks, row_totals, scaled_product, scatter_product
from kattn.backends.numba.tables import VALUE_RANGE, Layout
from kattn.backends.numba.vectors import WIDTH, exp2, first_lanes, full, load, maximum, peak, store, store_pairs

SPAN = 4  # blocks whose weights share a scale
LINE = SPAN * WIDTH
LOWEST = -1e30
_OVERFLOW = 2.0**24


class Sums(NamedTuple):
    """Pointers. The first five have an entry for each row; the others are scratch for one tile."""

    queries: Any
    query_scales: Any
    levels: Any
    totals: Any
    outs: Any
    logits: Any
    weights: Any
    partial: Any
    factors: Any
    ahead: Any  # one integer: how far beyond the present block the next lies, for the products to fetch it


@inlined
def score(layout: Layout, sums: Sums, rows: Any, block: Any, logits: Any, stride: int) -> None:
    """The logits of a tile of rows against one block."""
    scales, depth = block + layout.scales, layout.depth
    scaled_product(
        logits,
        stride,
        sums.query_scales,
        scales,
        sums.queries,
        rows,
        depth,
        block,
        WIDTH,
        depth,
        sums.ahead[0],
        layout.is_narrow,
    )


@function
def raise_level(sums: Sums, width: int, row: int, logits: Any, count: int) -> None:
    """To the greatest of `count` logits, if that is higher."""
    most = full(sums.levels[row])
    for j in range(0, count, WIDTH):
        most = maximum(load(logits + j), most)
    level = peak(most)
    fade = exp2(full(sums.levels[row] - level))
    sums.levels[row] = level
    sums.totals[row] *= peak(fade)
    for d in range(row * width, (row + 1) * width, WIDTH):
        store(sums.outs + d, load(sums.outs + d) * fade)


@function
def _raise_levels(sums: Sums, width: int, rows: Any, logits: Any, stride: int, blocks: int) -> bool:
    """For the rows whose weights overflowed. Returns whether any level rose."""
    has_risen = False
    for r in range(ROWS):
        if sums.factors[WIDTH + r] > _OVERFLOW:
            level = sums.levels[rows[r]]
            raise_level(sums, width, rows[r], logits + r * stride, blocks * WIDTH)
            has_risen |= sums.levels[rows[r]] > level
    return has_risen


@inlined
def weigh(layout: Layout, sums: Sums, rows: Any, block: Any, blocks: int, logits: Any, stride: int) -> None:
    """Add up to SPAN blocks to the sums of a tile of rows, given their logits."""
    partial, found = sums.partial, sums.factors + WIDTH
    while True:
        for r in range(ROWS):
            level, weight, most = sums.levels[rows[r]], full(0), full(0)
            for b in range(blocks):
                x = exp2(load(logits + (r * stride + b * WIDTH)) - level)
                y = x * load(block + (b * layout.size + layout.scales + 2 * WIDTH))
                weight, most = (weight + x, maximum(y, most)) if b else (x, y)
                store(sums.weights + (r * LINE + b * WIDTH), y)
            store(partial + r * WIDTH, weight)
            store(partial + (ROWS + r) * WIDTH, most)
        added = row_totals(partial)
        store(found, added)
        if not (added > _OVERFLOW) & first_lanes(ROWS) or not _raise_levels(
            sums, layout.width, rows, logits, stride, blocks
        ):
            break
    for r in range(ROWS):
        sums.totals[rows[r]] += found[r]
    store(sums.factors, 1)
    if layout.is_narrow:
        factors = row_peaks(partial + ROWS * WIDTH) * (1 / VALUE_RANGE) + 1e-34
        store(sums.factors, factors)
        store(found, full(1) / factors)
        for r in range(ROWS):
            for b in range(blocks):
                line = sums.weights + r * LINE
                store_pairs(line + b * (WIDTH // 2), load(line + b * WIDTH) * found[r])
    steps, width = WIDTH >> layout.is_narrow, layout.width
    for d in range(0, width, WIDTH):
        outs, values = sums.outs + d, block + (layout.values + d)
        scatter_product(
            outs,
            rows,
            width,
            sums.factors,
            sums.weights,
            LINE,
            values,
            blocks,
            layout.size,
            steps,
            width,
            sums.ahead[0],
            layout.is_narrow,
        )


@function
def score_blocks(layout: Layout, sums: Sums, rows: Any, block: Any, blocks: int, logits: Any, stride: int) -> None:
    for b in range(blocks):
        score(layout, sums, rows, block + b * layout.size, logits + b * WIDTH, stride)


@function
def weigh_blocks(layout: Layout, sums: Sums, rows: Any, block: Any, blocks: int, logits: Any, stride: int) -> None:
    for b in range(0, blocks, SPAN):
        weigh(layout, sums, rows, block + b * layout.size, min(SPAN, blocks - b), logits + b * WIDTH, stride)
