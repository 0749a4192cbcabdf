"""`means` and `extremes`: one pass over rows [B, H, L, D], where they lie."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.backends.numba.launching import Kernel, Rows, inlined, readable, rows
from kattn.backends.numba.matrices import AHEAD, add_row, clear, fetch, read, row_of
from kattn.backends.numba.vectors import WIDTH, floats, ints, load, maximum, padded, store, take_ticket
from kattn.runtime import fresh


def means(x: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    out, sizes = fresh(*x.shape[:2], count, x.shape[3]), fresh(*x.shape[:2], count, 1)
    _run(_means, x, labels, count * (padded(x.shape[3]) + 1), count, rows(out.flatten(0, 1)), sizes.data_ptr())
    return out, sizes


def extremes(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    out = fresh(*x.shape[:2], 2, x.shape[3])
    _run(_extremes, x, mask, 2 * padded(x.shape[3]), rows(out.flatten(0, 1)))
    low, high = out.to(x.dtype).split(1, 2)
    return low, high


def _run(kernel: Kernel, x: Tensor, labels: Tensor | None, scratch: int, *results: Any) -> None:
    x, (batch, heads, length, _) = readable(x), x.shape
    labels = None if labels is None else labels.to(torch.int32).expand(batch, -1).contiguous()
    shape, address = (batch, heads, length, x.stride(0) * x.element_size()), 0 if labels is None else labels.data_ptr()
    kernel(batch * heads, 16 * x.numel(), scratch, shape, rows(x[0]), address, *results)


@inlined
def _of_batch(x: Rows, offset: int) -> Rows:
    return Rows(x.address + offset, x.head_stride, x.stride, x.width, x.is_bf16)


@Kernel
def _means(counter: int, scratch: int, shape: Any, first: Rows, labels: int, count: int, out: Rows, sizes: int) -> None:
    (batch, heads, length, batch_bytes), width, sums = shape, padded(first.width), floats(scratch)
    members = ints(scratch) + count * width
    while True:
        task = take_ticket(ints(counter))
        if task >= batch * heads:
            return
        x, head, own = (
            _of_batch(first, task // heads * batch_bytes),
            task % heads,
            ints(labels) + task // heads * length,
        )
        clear(sums, count * width)
        for label in range(count):
            members[label] = 0
        for token in range(length):
            fetch(row_of(x, head, token + 2 * AHEAD), x.width >> x.is_bf16)
            label = own[token]
            if label < count:
                members[label] += 1
                for d in range(0, width, WIDTH):
                    target = sums + (label * width + d)
                    store(target, load(target) + read(x, row_of(x, head, token), d))
        for label in range(count):
            floats(sizes)[task * count + label] = members[label]
            add_row(out, row_of(out, task, label), sums + label * width, 1 / max(members[label], 1), False)


@Kernel
def _extremes(counter: int, scratch: int, shape: Any, first: Rows, mask: int, out: Rows) -> None:
    (batch, heads, length, batch_bytes), width = shape, padded(first.width)
    low, high = floats(scratch), floats(scratch) + width  # the first is negated
    while True:
        task = take_ticket(ints(counter))
        if task >= batch * heads:
            return
        x, head = _of_batch(first, task // heads * batch_bytes), task % heads
        for d in range(0, 2 * width, WIDTH):
            store(low + d, -math.inf)
        for token in range(length):
            fetch(row_of(x, head, token + 2 * AHEAD), x.width >> x.is_bf16)
            if not mask or ints(mask)[task // heads * length + token]:
                for d in range(0, width, WIDTH):
                    numbers = read(x, row_of(x, head, token), d)
                    store(low + d, maximum(numbers * -1, load(low + d)))
                    store(high + d, maximum(numbers, load(high + d)))
        add_row(out, row_of(out, task, 0), low, -1.0, False)
        add_row(out, row_of(out, task, 1), high, 1.0, False)
