"""`choose` as one kernel. The scores stay in registers, and only a bit of each is written."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kattn.backends.triton.common import ceil_div, on_device

WORD = tl.constexpr(32)  # clusters whose bits share an integer
_ROWS = 64


@triton.jit
def _word(scores: tl.tuple, word: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The scores [queries, WORD] of one word's clusters, their prices and their sizes."""
    rows, columns, offsets, charges, real, clusters = scores
    own = word * WORD + tl.arange(0, WORD)
    valid = own < clusters
    tile = offsets[:, None] + tl.where(valid, 0.0, -float("inf"))[None, :]
    for start in range(0, W, 32):  # W is just over a power of two
        part = start + tl.arange(0, 32)[None, :]
        left = tl.load(columns[:, None] + part, mask=real[:, None] & (part < W), other=0.0)
        right = tl.load(rows + own[:, None] * W + part, mask=valid[:, None] & (part < W), other=0.0)
        tile += tl.dot(left, right.T, input_precision="tf32x3")
    return tile, tl.load(charges + own, mask=valid, other=0.0), tl.load(charges + clusters + own, mask=valid, other=0.0)


@triton.jit
def _above(scores: tl.tuple, cut: tl.tensor, words: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """For each query, the keys of its clusters above `cut`, and its best score."""
    keys, peak = tl.zeros_like(cut), tl.zeros_like(cut)
    for word in range(words):
        tile, _, sizes = _word(scores, word, W)
        keys += tl.sum(tl.where(tile > cut[:, None], sizes[None, :], 0.0), 1)
        peak = tl.maximum(peak, tl.max(tile, 1))
    return keys, peak


@triton.jit(do_not_specialize=["queries", "clusters", "budget"])
def _choose(
    rows: tl.tensor,
    columns: tl.tensor,
    offsets: tl.tensor,
    charges: tl.tensor,
    bits: tl.tensor,
    costs: tl.tensor,
    refined: tl.tensor,
    queries: tl.tensor,
    clusters: tl.tensor,
    budget: tl.tensor,
    W: tl.constexpr,
    BISECTIONS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    blocks, words = tl.cdiv(queries, ROWS), tl.cdiv(clusters, WORD)
    n = (tl.program_id(0) // blocks).to(tl.int64)
    places = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    real, flat = places < queries, n * queries + places
    own = tl.load(offsets + flat, mask=real, other=0.0)
    scores = (rows + n * clusters * W, columns + flat * W, own, charges + n * clusters * 2, real, clusters)
    cut = tl.zeros([ROWS], tl.float32)
    if BISECTIONS:
        low = cut
        keys, peak = _above(scores, low, words, W)
        cut = tl.where(keys > budget, peak, low)
        for _ in range(BISECTIONS):
            middle = (low + cut) / 2
            over = _above(scores, middle, words, W)[0] > budget
            low, cut = tl.where(over, middle, low), tl.where(over, cut, middle)
    cost, total = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for word in range(words):
        tile, prices, sizes = _word(scores, word, W)
        chosen = tile > cut[:, None]
        cost += tl.sum(tl.where(chosen, prices[None, :], 0.0), 1)
        total += tl.sum(tl.where(chosen, sizes[None, :], 0.0), 1)
        packed = tl.sum(chosen.to(tl.int32) << tl.arange(0, WORD)[None, :], 1)
        tl.store(bits + (n * words + word) * queries + places, packed, mask=real)
    tl.store(costs + flat, cost, mask=real)
    tl.store(refined + flat, total, mask=real)


def choose_bits(
    rows: Tensor, columns: Tensor, offsets: Tensor, charges: Tensor, budget: int | None, limit: float, bisections: int
) -> tuple[Tensor, Tensor, Tensor]:
    (heads, clusters, width), queries = rows.shape, columns.shape[1]
    bits = rows.new_empty(heads, ceil_div(clusters, WORD.value), queries, dtype=torch.int32)
    costs, refined = rows.new_empty(heads, queries), rows.new_empty(heads, queries)
    tensors = (*(x.contiguous() for x in (rows, columns, offsets, charges)), bits, costs, refined)
    sizes = (queries, clusters, budget or 0, width, 0 if budget is None else bisections, _ROWS)
    with on_device(rows):
        _choose[(heads * ceil_div(queries, _ROWS),)](*tensors, *sizes, num_stages=2)
    dear = costs > limit
    return bits.masked_fill_(dear[:, None], 0), dear, refined
