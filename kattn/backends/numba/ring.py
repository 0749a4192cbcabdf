"""One step of decoding on a ring of int16 keys and values: the write and the attention, in one launch."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from torch import Tensor

from kattn.backends.numba.launching import Kernel, function
from kattn.backends.numba.vectors import (
    FLOATS,
    WIDTH,
    Pointer,
    builtin,
    call,
    exp2,
    first_lanes,
    floats,
    full,
    ints,
    load,
    load_first,
    maximum,
    padded,
    peak,
    prefetch,
    store,
    store_first,
    take_ticket,
    total,
    vector,
    where,
)
from kattn.runtime import LOG2E, NARROW_PEAK, SINKS

_SHORTS = ir.VectorType(ir.IntType(16), WIDTH)
_LOWEST = -3e38


@builtin(Pointer(types.int16), types.intp)
def _shorts(b: Any, address: Any) -> Any:
    return b.inttoptr(address, _SHORTS.element.as_pointer())


@builtin(Pointer(types.int64), types.intp)
def _longs(b: Any, address: Any) -> Any:
    return b.inttoptr(address, ir.IntType(64).as_pointer())


@builtin(vector, None)
def _load_shorts(b: Any, p: Any) -> Any:
    return b.sitofp(b.load(b.bitcast(p, _SHORTS.as_pointer()), align=2), FLOATS)


@builtin(types.none, None, vector)
def _store_shorts(b: Any, p: Any, x: Any) -> None:
    rounded = call(b, f"llvm.rint.v{WIDTH}f32", FLOATS, x)
    b.store(b.fptosi(rounded, _SHORTS), b.bitcast(p, _SHORTS.as_pointer()), align=2)


def step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ring: tuple[Tensor, ...],
    counts: Tensor,
    window: int,
    size: int,
    scale: float,
) -> Tensor:
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    (batch, heads, slots, depth), width = ring[0].shape, ring[1].shape[3]
    (_, query_heads, _, dim), value_dim = query.shape, value.shape[3]
    out, group = query.new_empty(batch, query_heads, 1, value_dim), query_heads // heads
    # Plain numbers, as Numba takes several times as long to read tuples.
    addresses = [x.data_ptr() for x in (query, key, value, *ring, counts, out)]
    sizes = batch, heads, group, dim, value_dim, slots, window, size
    scratch = group * (depth + width + WIDTH + 1) + 2 * WIDTH
    _step(batch * heads, batch * query_heads * slots * (depth + width), scratch, *addresses, *sizes, float(scale))
    return out


@function
def _put(target: Any, source: Any, width: int) -> Any:
    """Returns its scale, or NaN if it is not finite."""
    most, poison = full(0), full(0)
    for d in range(0, width, WIDTH):
        x = load_first(source + d, width - d)
        most, poison = maximum(maximum(x, x * -1), most), poison + x * 0
    scale = peak(most) / np.float32(NARROW_PEAK) + total(poison)
    for d in range(0, width, WIDTH):
        _store_shorts(target + d, load_first(source + d, width - d) / scale if scale > 1e-36 else full(0))
    return scale


@function
def _attend_run(
    keys: Any,
    values: Any,
    scales: Any,
    count: int,
    depth: int,
    width: int,
    query: Any,
    sums: Any,
    level: Any,
    logits: Any,
) -> None:
    """Add at most a vector of neighbouring slots to one query's `sums`, after which come the weights by lane."""
    for j in range(count):
        products = full(0)
        for d in range(0, depth, WIDTH):
            products += _load_shorts(keys + (j * depth + d)) * load(query + d)
        logits[j], logits[WIDTH + j] = total(products) * scales[2 * j], scales[2 * j + 1]
    x = where(first_lanes(count), load(logits), -math.inf)
    top = max(peak(x), level[0])
    weights, fade = exp2(x - top), exp2(full(level[0] - top))
    level[0] = top
    store(sums + width, load(sums + width) * fade + weights)
    store(logits, weights * load_first(logits + WIDTH, count))
    for d in range(0, width, WIDTH):
        found = load(sums + d) * fade
        for j in range(count):
            found += _load_shorts(values + (j * width + d)) * logits[j]
        store(sums + d, found)


@Kernel
def _step(
    counter: int,
    scratch: int,
    query: int,
    key: int,
    value: int,
    all_keys: int,
    all_values: int,
    all_scales: int,
    counts: int,
    out: int,
    batch: int,
    heads: int,
    group: int,
    dim: int,
    value_dim: int,
    slots: int,
    window: int,
    size: int,
    scale: float,
) -> None:
    depth, width, logits = padded(dim), padded(value_dim), floats(scratch)
    queries = logits + 2 * WIDTH
    sums = queries + group * depth
    levels = sums + group * (width + WIDTH)
    while True:
        task = take_ticket(ints(counter))
        if task >= batch * heads:
            return
        keys, values = _shorts(all_keys) + task * slots * depth, _shorts(all_values) + task * slots * width
        scales, count = floats(all_scales) + 2 * task * slots, _longs(counts)[task // heads]
        slot = count - 1 if count <= SINKS else SINKS + (count - 1 - SINKS) % size
        scales[2 * slot] = _put(keys + slot * depth, floats(key) + task * dim, dim)
        scales[2 * slot + 1] = _put(values + slot * width, floats(value) + task * value_dim, value_dim)
        for g in range(group):
            for d in range(0, depth, WIDTH):
                x = load_first(floats(query) + ((task * group + g) * dim + d), dim - d)
                store(queries + (g * depth + d), x * (scale * LOG2E))
            for d in range(0, width + WIDTH, WIDTH):
                store(sums + (g * (width + WIDTH) + d), 0)
            levels[g] = _LOWEST
        rank = 0
        while rank < count:
            slot = rank if rank < SINKS else SINKS + (rank - SINKS) % size
            run = min(WIDTH, count - rank, (SINKS if rank < SINKS else SINKS + size) - slot)
            for g in range(group):
                # The next run arrives while this one is worked on.
                for j in range(g * WIDTH, WIDTH * depth, group * WIDTH):
                    prefetch(keys + ((slot + run) * depth + j))
                for j in range(g * WIDTH, WIDTH * width, group * WIDTH):
                    prefetch(values + ((slot + run) * width + j))
                own = queries + g * depth, sums + g * (width + WIDTH), levels + g
                tokens = keys + slot * depth, values + slot * width, scales + 2 * slot
                _attend_run(tokens[0], tokens[1], tokens[2], run, depth, width, own[0], own[1], own[2], logits)
            rank = max(rank + run, count - window)
        for g in range(group):
            found, target = sums + g * (width + WIDTH), floats(out) + (task * group + g) * value_dim
            weight = total(load(found + width))
            for d in range(0, value_dim, WIDTH):
                store_first(target + d, load(found + d) / weight, value_dim - d)
