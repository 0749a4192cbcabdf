"""`linear`, in fp32."""

import torch.nn.functional as F
from torch import Tensor

from kattn.backends.numba.launching import Kernel, Rows, dense, rows
from kattn.backends.numba.matrices import row_of
from kattn.backends.numba.products import ROWS, gather_product
from kattn.backends.numba.vectors import WIDTH, floats, ints, load, store_first, take_ticket
from kattn.runtime import fresh

_TASK = 12 * ROWS  # rows, which stay in the cache while the columns pass


def forward(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    left, (sets, count, _) = dense(left), right.shape
    right = F.pad(right, (0, 1, 0, -count % WIDTH))
    if offsets is not None:
        right[:, :count, -1] = offsets
    panels = right.unflatten(1, (-1, WIDTH)).mT.flatten(2).contiguous()  # each [D, 32], and then its offsets
    out, tasks = fresh(sets, left.shape[1], count), sets * -(-left.shape[1] // _TASK)
    _linear(tasks, left.numel() * count, ROWS * (WIDTH + 1), sets, left.shape[1], rows(left), rows(panels), rows(out))
    return out


@Kernel
def _linear(counter: int, scratch: int, sets: int, length: int, left: Rows, panels: Rows, out: Rows) -> None:
    tile, numbers, parts = floats(scratch), ints(scratch) + ROWS * WIDTH, (length + _TASK - 1) // _TASK
    while True:
        task = take_ticket(ints(counter))
        if task >= sets * parts:
            return
        n, start = task // parts, task % parts * _TASK
        for column in range(0, out.width, WIDTH):
            panel = row_of(panels, n, column // WIDTH)
            for first in range(start, min(start + _TASK, length), ROWS):
                for r in range(ROWS):
                    numbers[r] = min(first + r, length - 1)
                gather_product(tile, WIDTH, row_of(left, n, 0), numbers, left.stride, panel, WIDTH, left.width)
                for r in range(ROWS):
                    x = load(tile + r * WIDTH) + load(panel + left.width * WIDTH)
                    store_first(row_of(out, n, numbers[r]) + column, x, out.width - column)
