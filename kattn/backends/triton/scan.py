"""The causal FAVOR+ scan. Features are computed in registers and never written to memory.

Each program of a sweep takes one block of features and one part of the sequence, starting from the sum of the parts
before it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kattn import runtime
from kattn.backends.sweeps import Scan, Side
from kattn.backends.triton.attend import baselines
from kattn.backends.triton.common import (
    DTYPES,
    FLOOR,
    LOG2E,
    ROUGH,
    capability,
    ceil_div,
    is_hopper,
    load_flat,
    load_rows,
    merge_parts,
    on_device,
    padded,
    part_length,
    product,
    store_normalised,
    store_rows,
    strided,
)

_HEADROOM = tl.constexpr(runtime.HEADROOM)
_SIZES = ["heads", "length", "features", "part"]


def _packed(side: Side, heads: int) -> tuple[Any, ...]:
    """Four tensors with their strides, then how many query heads share each head. Flat, as Triton needs."""
    bias, scalars = ((x, *x.stride()) for x in (side.bias, side.scalars))
    return *strided(side.tokens), *bias, *strided(side.vectors), *scalars, heads // side.tokens.shape[1]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Features span more than fp16's range, so there they go through tf32, which has the same precision."""
    if DTYPE == tl.bfloat16:  # noqa: SIM300
        return tl.dot(a.to(DTYPE), b.to(DTYPE), acc)
    elif DTYPE == tl.float16:  # noqa: SIM300
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision=ROUGH)
    else:
        return product(a, b, acc)


@triton.jit
def _scalars(
    x: tl.tuple, b: tl.tensor, h: tl.tensor, tokens: tl.tensor, valid: tl.tensor, other: tl.tensor
) -> tl.tensor:
    return tl.load(x[0] + b * x[1] + h * x[2] + tokens * x[3], mask=valid, other=other)


@triton.jit
def _logs(
    side: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    tokens: tl.tensor,
    valid: tl.tensor,
    w: tl.tensor,
    root: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    x = load_rows(side[0:4], b, h // side[16], tokens, valid, D, w.shape[1])
    bias = _scalars(side[4:8], b, h // side[16], tokens, valid, -float("inf"))
    return product(x, w.T, None) * (root * LOG2E) + bias[:, None] * LOG2E


@triton.jit
def _contents(
    side: tl.tuple, b: tl.tensor, h: tl.tensor, tokens: tl.tensor, valid: tl.tensor, V: tl.constexpr, VP: tl.constexpr
) -> tl.tuple:
    return load_rows(side[8:12], b, h // side[16], tokens, valid, V, VP), _scalars(
        side[12:16], b, h // side[16], tokens, valid, 0.0
    )


@triton.jit
def _begin(
    projections: tl.tensor,
    heads: tl.tensor,
    features: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Batch row, head, this program's rows of the states [parts, B, H, F], which of them exist, and its projections."""
    head = tl.program_id(0).to(tl.int64)
    mine = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    w = load_flat(projections, mine, mine < features, D, DP)
    return (
        head // heads,
        head % heads,
        (tl.program_id(1) * tl.num_programs(0) + head) * features + mine,
        mine < features,
        w,
    )


@triton.jit(do_not_specialize=_SIZES)
def _summarise(
    writers: tl.tuple,
    projections: tl.tensor,
    states: tl.tuple,
    root: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    features: tl.tensor,
    part: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    b, h, slots, exists, w = _begin(projections, heads, features, D, DP, BLOCK)
    level, total = tl.full([BLOCK], FLOOR, tl.float32), tl.zeros([BLOCK], tl.float32)
    sums = tl.zeros([BLOCK, VP], tl.float32)
    first = tl.program_id(1) * part
    for start in range(first, tl.minimum(first + part, length), CHUNK):
        steps = start + tl.arange(0, CHUNK)
        tokens, valid = length - 1 - steps if REVERSE else steps, steps < length
        x = load_rows(writers[0:4], b, h // writers[16], tokens, valid, D, DP)
        bias = _scalars(writers[4:8], b, h // writers[16], tokens, valid, -float("inf"))
        logs = product(w, x.T, None) * (root * LOG2E) + bias[None, :] * LOG2E
        vectors, scalars = _contents(writers, b, h, tokens, valid, V, VP)
        risen = tl.maximum(level, tl.max(logs, 1))
        weights, old = tl.exp2(logs - risen[:, None]), tl.exp2(level - risen)
        sums = _dot(weights, vectors, sums * old[:, None], DTYPE)
        total, level = total * old + tl.sum(weights * scalars[None, :], 1), risen
    store_rows(states[0], slots, exists, sums, V)
    tl.store(states[1] + slots, total, mask=exists)
    tl.store(states[2] + slots, level, mask=exists)


@triton.jit(do_not_specialize=["parts", "count"])
def _accumulate(
    states: tl.tuple, carried: tl.tuple, parts: tl.tensor, count: tl.tensor, V: tl.constexpr, VP: tl.constexpr
) -> None:
    """Replace each part's state by `carried` plus those of the parts before it, and `carried` by the sum of all."""
    rows = tl.program_id(0).to(tl.int64) * 8 + tl.arange(0, 8)
    valid = rows < count
    sums = load_flat(carried[0], rows, valid, V, VP)
    total, level = tl.load(carried[1] + rows, mask=valid), tl.load(carried[2] + rows, mask=valid)
    slots = rows
    for _ in range(parts):
        own_sums = load_flat(states[0], slots, valid, V, VP)
        own_total, own_level = tl.load(states[1] + slots, mask=valid), tl.load(states[2] + slots, mask=valid)
        tl.debug_barrier()  # several threads read a row's scalars, and one overwrites them
        store_rows(states[0], slots, valid, sums, V)
        tl.store(states[1] + slots, total, mask=valid)
        tl.store(states[2] + slots, level, mask=valid)
        risen = tl.maximum(level, own_level)
        old, new = tl.exp2(level - risen), tl.exp2(own_level - risen)
        sums, total, level = sums * old[:, None] + own_sums * new[:, None], total * old + own_total * new, risen
        slots += count
    store_rows(carried[0], rows, valid, sums, V)
    tl.store(carried[1] + rows, total, mask=valid)
    tl.store(carried[2] + rows, level, mask=valid)


@triton.jit(do_not_specialize=_SIZES)
def _sweep(
    readers: tl.tuple,
    writers: tl.tuple,
    projections: tl.tensor,
    states: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    root: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    features: tl.tensor,
    part: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    REVERSE: tl.constexpr,
    GRADIENTS: tl.constexpr,
) -> None:
    b, h, slots, exists, w = _begin(projections, heads, features, D, DP, BLOCK)
    sums = load_flat(states[0], slots, exists, V, VP)
    total, level = (
        tl.load(states[1] + slots, mask=exists, other=0.0),
        tl.load(states[2] + slots, mask=exists, other=0.0),
    )
    first_row = (tl.program_id(2) * tl.num_programs(0) + b * heads + h) * length
    offsets = tl.arange(0, CHUNK)
    start = tl.program_id(1) * part
    stop = tl.minimum(start + part, length)
    while start < stop:
        steps = start + offsets
        tokens, valid = length - 1 - steps if REVERSE else steps, steps < stop
        logs = tl.where(exists[None, :], _logs(writers, b, h, tokens, valid, w, root, D), -float("inf"))
        # The chunk ends before the first writer that rises too far above the level.
        kept = tl.min(tl.where(tl.max(logs - level[None, :], 1) > _HEADROOM, offsets, CHUNK))
        if kept == 0:
            risen = tl.maximum(level, tl.max(tl.where(offsets[:, None] == 0, logs, FLOOR), 0))
            old = tl.exp2(level - risen)
            sums, total, level = sums * old[:, None], total * old, risen
        else:
            valid = valid & (offsets < kept)
            written = tl.where(valid[:, None], tl.exp2(logs - level[None, :]), 0.0)
            vectors, scalars = _contents(writers, b, h, tokens, valid, V, VP)
            wants = tl.where(
                exists[None, :], _logs(readers, b, h, tokens, valid, w, root, D) + level[None, :], -float("inf")
            )
            visible = offsets[:, None] >= offsets[None, :]
            if GRADIENTS:  # the log-sum-exp is in the bias, so the weights come out normalised
                read = tl.exp2(wants)
                own_vectors, own_scalars = _contents(readers, b, h, tokens, valid, V, VP)
                pairs = product(own_vectors, vectors.T, None) + own_scalars[:, None] * scalars[None, :]
                grad_logs = _dot(own_vectors, sums.T, own_scalars[:, None] * total[None, :], DTYPE)
                grad_logs = read * _dot(tl.where(visible, pairs, 0.0), written, grad_logs, DTYPE)
                grad_tokens = _dot(grad_logs, w, None, DTYPE) * root
                if REVERSE:  # a key's bias holds -|k|² scale / 2
                    x = load_rows(readers[0:4], b, h // readers[16], tokens, valid, D, DP)
                    grad_tokens -= x * (tl.sum(grad_logs, 1) * (root * root))[:, None]
                    weights = tl.where(visible, _dot(read, written.T, None, DTYPE), 0.0)
                    store_rows(
                        out, first_row + tokens, valid, _dot(weights, vectors, _dot(read, sums, None, DTYPE), DTYPE), V
                    )
                store_rows(grad, first_row + tokens, valid, grad_tokens, D)
            else:
                peak = tl.maximum(tl.max(wants, 1), 2 * FLOOR)
                read = tl.exp2(wants - peak[:, None])
                weights = tl.where(visible, _dot(read, written.T, None, DTYPE), 0.0)
                result = _dot(weights, vectors, _dot(read, sums, None, DTYPE), DTYPE)
                weight = tl.sum(weights, 1) + tl.sum(read * total[None, :], 1)
                store_normalised(out, lse, first_row + tokens, valid, result, weight, peak, V)
            sums = _dot(written.T, vectors, sums, DTYPE)
            total += tl.sum(written * scalars[:, None], 0)
            start += kept


class _Scan(Scan):
    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, projections: Tensor, bias: Tensor, scale: float
    ) -> None:
        super().__init__(query, key, value, projections, bias, scale)
        self.weights = projections.to(query.dtype).contiguous()
        (batch, heads, length, dim), features, width = query.shape, len(projections), value.shape[3]
        # Before Hopper a product takes both operands from registers, so that large tiles spill.
        widest = max(dim, width)
        narrow = widest <= (32 if 0 < capability() < 90 else 64)
        roomy = narrow and query.dtype == torch.bfloat16
        block, chunk = (64, 64) if roomy else (64, 32) if narrow and not is_hopper() else (32, 32)
        self.options = {"num_stages": 3 if widest <= 64 else 2}
        if query.dtype == torch.float32:  # each product is three, with their operands
            block, chunk, self.options = 32, 16, {"num_stages": 2, "num_warps": 8}
        self.blocks = ceil_div(features, block)
        part = part_length(length, batch * heads * self.blocks, chunk)
        self.grid = (batch * heads, ceil_div(length, part), self.blocks)
        self.arguments = (
            heads,
            length,
            features,
            part,
            dim,
            padded(dim),
            width,
            padded(width),
            DTYPES[query.dtype],
            block,
            chunk,
        )

    def buffer(self, *width: int, dtype: torch.dtype | None = None) -> Tensor:
        """One result for each block of features."""
        return self.query.new_empty(self.blocks, *self.query.shape[:3], *width, dtype=dtype)

    def attend(self, queries: Side, carried: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        outs, lses = self.buffer(carried[0].shape[3]), self.buffer(dtype=torch.float32)
        self.run(queries, self.keys, carried, (outs, lses, outs), False, False)
        return merge_parts(outs, lses, self.query.dtype)

    def gradients(self, readers: Side, writers: Side, carried: tuple[Tensor, ...], reverse: bool) -> tuple[Tensor, ...]:
        tokens, vectors = self.buffer(self.query.shape[3]), self.buffer(carried[0].shape[3])
        self.run(readers, writers, carried, (vectors, carried[1], tokens), reverse, True)
        return (tokens.sum(0), vectors.sum(0)) if reverse else (tokens.sum(0),)

    def baselines(self, out: Tensor, grad_out: Tensor, grad_lse: Tensor) -> Tensor:
        return baselines(out, grad_out, grad_lse, self.query.dtype)

    def run(
        self, readers: Side, writers: Side, carried: tuple[Tensor, ...], results: tuple[Tensor, ...], *modes: bool
    ) -> None:
        """`modes` are REVERSE and GRADIENTS. `carried` ends as the state after the last writer."""
        heads, width = self.query.shape[1], carried[0].shape[3]
        states = tuple(x.new_empty(self.grid[1], *x.shape) for x in carried)
        packed, count = _packed(writers, heads), carried[1].numel()
        _summarise[self.grid](packed, self.weights, states, self.root, *self.arguments, modes[0], **self.options)
        _accumulate[(ceil_div(count, 8),)](states, carried, self.grid[1], count, width, padded(width))
        sides = _packed(readers, heads), packed
        _sweep[self.grid](*sides, self.weights, states, *results, self.root, *self.arguments, *modes, **self.options)


def forward(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    key, value, projections, bias, summary, weight, scale = rest
    with on_device(query):
        return _Scan(query, key, value, projections, bias, scale).forward(summary, weight)


def backward(query: Tensor, *rest: Any) -> list[Tensor]:
    key, value, projections, bias, *saved, _, scale = rest
    with on_device(query):
        return _Scan(query, key, value, projections, bias, scale).backward(*saved)
