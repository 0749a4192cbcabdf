"""Keys and values packed for the products, in blocks of 32 tokens.

A block holds its keys along the lanes, then its values, then for each token the key's scale, the bias and the value's
scale. Narrow tables hold pairs of int16 in each word. Every token has scales of its own, so no token moves another.
"""

import copy
import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kattn.backends import index
from kattn.backends.numba.launching import Kernel, Rows, dense, function, inlined, rows
from kattn.backends.numba.matrices import AHEAD, clear, fetch, row_of, transpose
from kattn.backends.numba.products import PAIR_DOT
from kattn.backends.numba.vectors import (
    WIDTH,
    first_lanes,
    floats,
    full,
    half,
    ints,
    load,
    load_first,
    maximum,
    padded,
    peak,
    store,
    store_first,
    store_pairs,
    take_ticket,
    total,
    where,
    with_half,
)
from kattn.runtime import LOG2E, fresh

KEY_RANGE = 32700.0  # a key's and a query's norm: by Cauchy-Schwarz, every partial sum then fits an int32
VALUE_RANGE = 4095.0  # a value's and a weight's peak, so that 128 products fit an int32
_TINY = 1e-18
_TASK = 512  # tokens
_GROWTH = 4  # blocks


class Layout(NamedTuple):
    """Of a block, in words."""

    is_narrow: int
    depth: int  # of a key
    width: int  # of a value, padded
    values: int  # where they start
    scales: int
    size: int


class Blocks(NamedTuple):
    address: int
    head_stride: int
    length: int  # in tokens


NO_BLOCKS = Blocks(0, 0, 0)


class Table(index.Table):
    """Tokens are stored as offsets from `centres`, which then cost no precision."""

    kernels, rounds, price = "kattn.backends.numba.clusters", True, 1.25

    def __init__(self, key: Tensor, value: Tensor, centres: tuple[Tensor, Tensor] | None = None) -> None:
        """For tokens like these. With `centres`, [N, D] and [N, Dv], they may be rounded to 16 bits."""
        (heads, _, self.dim), self.value_dim = key.shape, value.shape[2]
        is_narrow, width = centres is not None and PAIR_DOT is not None, padded(self.value_dim)
        depth = padded(self.dim) // 2 if is_narrow else self.dim
        scales = WIDTH * depth + WIDTH // (1 + is_narrow) * width
        self.layout = Layout(int(is_narrow), depth, width, WIDTH * depth, scales, scales + 3 * WIDTH)
        self.centres = key.new_zeros(heads, 2, max(padded(self.dim), width), dtype=torch.float32)
        if centres is not None:
            self.centres[:, 0, : self.dim], self.centres[:, 1, : self.value_dim] = centres
        self.words, self.length = self.centres.new_empty(heads, 0, self.layout.size), 0

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.words.data_ptr(), self.words.stride(0), self.length)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    def empty(self, room: int = 0, *, centred: bool = True) -> Self:
        other = copy.copy(self)
        other.centres = self.centres if centred else torch.zeros_like(self.centres)
        other.words, other.length = fresh(len(self.words), -(-room // WIDTH), self.layout.size), 0
        return other

    def copy(self, room: int = 0) -> Self:
        other, used = self.empty(max(room, self.length)), -(-self.length // WIDTH)
        other.words[:, :used], other.length = self.words[:, :used], self.length
        return other

    def truncate(self, length: int) -> None:
        self.length = length

    def append(self, key: Tensor, value: Tensor, bias: Tensor | None = None, order: Tensor | None = None) -> None:
        heads, count, _ = key.shape
        if count == 0:
            return
        if self.length + count > self.words.shape[1] * WIDTH:
            self.words = self.copy(max(self.length + count, self.length + _GROWTH * WIDTH)).words
        key, value = dense(key), dense(value)
        bias = None if bias is None else dense(bias).expand(heads, count).contiguous()
        order = None if order is None else order.int().contiguous()
        extras = [0 if x is None else x.data_ptr() for x in (bias, order)]
        tokens = (rows(key), rows(value), rows(self.centres), *extras, heads, count)
        scratch = (2 * WIDTH + 1) * padded(self.dim)
        _pack(heads * (count // _TASK + 1), 2048 * heads * count, scratch, self.layout, self.blocks, *tokens)
        self.length += count

    def read(self) -> tuple[Tensor, Tensor]:
        heads = len(self.words)
        key, value = (fresh(heads, self.length, dim) for dim in (self.dim, self.value_dim))
        tokens = (rows(key), rows(value), rows(self.centres), heads)
        _unpack(heads, 2048 * heads * self.length, 512, self.layout, self.blocks, *tokens)
        return key, value


@inlined
def blocks_of(blocks: Blocks, head: int) -> Any:
    return floats(blocks.address) + head * blocks.head_stride


@function
def encode(target: Any, source: Any, centre: Any, width: int, is_narrow: int) -> Any:
    """Writes a key or a query as the products take it, and returns its scale."""
    squares = full(0)
    for d in range(0, width, WIDTH):
        x = load_first(source + d, width - d) - load(centre + d)
        store(target + d, x)
        squares += x * x
    if not is_narrow:
        return np.float32(1)
    scale = np.sqrt(total(squares)) * np.float32(1 / KEY_RANGE) + np.float32(_TINY)
    for d in range(0, width, WIDTH):
        store_pairs(target + d // 2, load(target + d) * (np.float32(1) / scale))
    return scale


@inlined
def _value_row(layout: Layout, block: Any, lane: int) -> Any:
    return block + (layout.values + (lane % (WIDTH // 2) if layout.is_narrow else lane) * layout.width)


@inlined
def _put_value(layout: Layout, block: Any, lane: int, source: Any, centre: Any, width: int) -> Any:
    """Returns its scale, or NaN if it is not finite. It is then stored as zeros, as queries that cannot see it may."""
    most, poison, target = full(_TINY), full(0), _value_row(layout, block, lane)
    for d in range(0, width, WIDTH):
        x = load_first(source + d, width - d) - load(centre + d)
        most, poison = maximum(maximum(x, x * -1), most), poison + x * 0
    is_finite = total(poison) == 0
    scale = peak(most) * np.float32(1 / VALUE_RANGE) if layout.is_narrow else np.float32(1)
    for d in range(0, width, WIDTH):
        x = (load_first(source + d, width - d) - load(centre + d)) * (np.float32(1) / scale) if is_finite else full(0)
        store(target + d, with_half(load(target + d), x, lane >= WIDTH // 2) if layout.is_narrow else x)
    return scale if is_finite else np.float32(math.nan)


@Kernel
def _pack(
    counter: int,
    scratch: int,
    layout: Layout,
    blocks: Blocks,
    key: Rows,
    value: Rows,
    centres: Rows,
    bias: int,
    order: int,
    heads: int,
    count: int,
) -> None:
    # Tasks end at the edges of blocks, whose words are shared by tokens.
    start, stop = blocks.length // WIDTH * WIDTH, blocks.length + count
    parts, depth = (stop - start + _TASK - 1) // _TASK, padded(layout.depth)
    across, words = floats(scratch), floats(scratch) + WIDTH * depth  # `encode` may run over into the next row
    while True:
        task = take_ticket(ints(counter))
        if task >= heads * parts:
            return
        head, first = task // parts, start + task % parts * _TASK
        for slot in range(max(first, blocks.length), min(first + _TASK, stop)):
            block, lane = blocks_of(blocks, head) + slot // WIDTH * layout.size, slot % WIDTH
            if lane == 0:
                clear(block, layout.size)
            token = slot - blocks.length
            later = min(token + AHEAD, count - 1)
            if order:
                token, later = ints(order)[head * count + token], ints(order)[head * count + later]
            fetch(row_of(key, head, later), key.width)
            fetch(row_of(value, head, later), value.width)
            source = row_of(key, head, token)
            scale = encode(words + lane * depth, source, row_of(centres, head, 0), key.width, layout.is_narrow)
            if lane == WIDTH - 1 or slot == stop - 1:
                transpose(across, words, depth)
                new = first_lanes(lane + 1) & ~first_lanes(blocks.length - slot + lane)
                for d in range(0, layout.depth * WIDTH, WIDTH):
                    store(block + d, where(new, load(across + d), load(block + d)))
            unit = _put_value(layout, block, lane, row_of(value, head, token), row_of(centres, head, 1), value.width)
            scales = block + (layout.scales + lane)
            scales[0], scales[2 * WIDTH] = (scale, unit) if unit == unit else (unit, np.float32(0))
            scales[WIDTH] = floats(bias)[head * count + token] * LOG2E if bias else 0


@Kernel
def _unpack(
    counter: int, scratch: int, layout: Layout, blocks: Blocks, key: Rows, value: Rows, centres: Rows, heads: int
) -> None:
    words = floats(scratch)
    while True:
        head = take_ticket(ints(counter))
        if head >= heads:
            return
        for slot in range(blocks.length):
            block, lane = blocks_of(blocks, head) + slot // WIDTH * layout.size, slot % WIDTH
            scales = block + (layout.scales + lane)
            for d in range(layout.depth):
                words[d] = block[d * WIDTH + lane]
            if layout.is_narrow:
                for d in range(2 * layout.depth - WIDTH, -1, -WIDTH):  # from the end, so as to widen in place
                    pairs = load(words + d // 2)
                    store_first(words + (d + WIDTH // 2), half(pairs, True), WIDTH // 2)
                    store_first(words + d, half(pairs, False), WIDTH // 2)
            for d in range(0, key.width, WIDTH):
                x = load(words + d) * scales[0] + load(row_of(centres, head, 0) + d)
                store_first(row_of(key, head, slot) + d, x, key.width - d)
            for d in range(0, value.width, WIDTH):
                x = load(_value_row(layout, block, lane) + d)
                x = half(x, lane >= WIDTH // 2) if layout.is_narrow else x
                x = x * scales[2 * WIDTH] + load(row_of(centres, head, 1) + d)
                store_first(row_of(value, head, slot) + d, x, value.width - d)
