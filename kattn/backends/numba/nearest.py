"""`nearest`, in fp32. Points lie along the lanes, and their scores never leave the cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends.numba.launching import Kernel, Rows, dense, readable, rows
from kattn.backends.numba.matrices import multiply, row_of, stage, transpose
from kattn.backends.numba.products import BAND
from kattn.backends.numba.vectors import WIDTH, floats, full, ints, load, padded, store, take_ticket, where

_TASK = 8 * WIDTH  # points


def forward(points: Tensor, pulled: Tensor, offsets: Tensor) -> Tensor:
    points, (sets, count, dim), length = readable(points), pulled.shape, points.shape[1]
    pulled, offsets = (
        dense(F.pad(pulled, (0, 0, 0, -count % BAND)) if count % BAND else pulled),
        dense(offsets[..., None]),
    )
    labels = points.new_empty(sets, length, dtype=torch.int32)
    tensors = rows(points), rows(pulled), rows(offsets), labels.data_ptr()
    _nearest(
        sets * -(-length // _TASK),
        points.numel() * count,
        (2 * padded(dim) + WIDTH) * WIDTH,
        sets,
        length,
        count,
        *tensors,
    )
    return labels.long()


@Kernel
def _nearest(
    counter: int,
    scratch: int,
    sets: int,
    length: int,
    count: int,
    points: Rows,
    pulled: Rows,
    offsets: Rows,
    labels: int,
) -> None:
    staged, parts = floats(scratch), (length + _TASK - 1) // _TASK
    across, scores = staged + WIDTH * padded(points.width), staged + 2 * WIDTH * padded(points.width)
    while True:
        task = take_ticket(ints(counter))
        if task >= sets * parts:
            return
        n, start = task // parts, task % parts * _TASK
        for first in range(start, min(start + _TASK, length), WIDTH):
            stage(staged, points, n, first, length - first)
            transpose(across, staged, points.width)
            best, found = full(-math.inf), full(0)
            for centre in range(0, count, WIDTH):
                size = min(count - centre, WIDTH)
                multiply(scores, row_of(pulled, n, centre), pulled.stride, across, size, points.width, WIDTH, False)
                for c in range(size):
                    x = load(scores + c * WIDTH) + row_of(offsets, n, centre + c)[0]
                    best, found = where(x > best, x, best), where(x > best, centre + c, found)
            store(scores, found)
            for j in range(min(length - first, WIDTH)):
                ints(labels)[n * length + first + j] = int(scores[j])
