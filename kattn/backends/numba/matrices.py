"""Rows of tensors, and small fp32 matrices in scratch, with rows in multiples of `BAND` and columns of 32."""

from typing import Any

from kattn.backends.numba.launching import Rows, function, inlined
from kattn.backends.numba.products import BAND, strided_product, transpose_square
from kattn.backends.numba.vectors import (
    WIDTH,
    floats,
    load,
    load_bf16,
    load_first,
    padded,
    prefetch,
    store,
    store_bf16,
    store_first,
)

AHEAD = 6  # tokens to fetch; a processor does not foresee rows that lie far apart


@inlined
def row_of(x: Rows, head: int, token: int) -> Any:
    return floats(x.address) + (head * x.head_stride + token * x.stride)


@inlined
def fetch(row: Any, words: int) -> None:
    for d in range(0, words, 16):
        prefetch(row + d)


@inlined
def read(x: Rows, row: Any, d: int) -> Any:
    """From column `d` of a row of `x`, with zeros past its end."""
    return load_bf16(row + (d >> 1), (x.width - d) >> 1) if x.is_bf16 else load_first(row + d, x.width - d)


@inlined
def write(x: Rows, row: Any, d: int, numbers: Any) -> None:
    if x.is_bf16:
        store_bf16(row + (d >> 1), numbers, (x.width - d) >> 1)
    else:
        store_first(row + d, numbers, x.width - d)


@function
def copy_row(target: Any, x: Rows, row: Any) -> None:
    """Padded with zeros."""
    for d in range(0, x.width, WIDTH):
        store(target + d, read(x, row, d))


@function
def add_row(x: Rows, row: Any, source: Any, factor: float, add: bool) -> None:
    """Into a row of `x`, whose old contents stay if `add`."""
    for d in range(0, x.width, WIDTH):
        numbers = load(source + d) * factor
        write(x, row, d, numbers + read(x, row, d) if add else numbers)


@inlined
def clear(target: Any, words: int) -> None:
    for d in range(0, words, WIDTH):
        store(target + d, 0)


@function
def product(
    out: Any, left: Any, across: int, along: int, right: Any, rows: int, steps: int, columns: int, add: bool
) -> None:
    """out [rows, columns] = left [rows, steps] @ right [steps, columns], added to what it held if `add`.

    The rows of `left` are `across` apart, and its columns `along`.
    """
    for r in range(0, rows, BAND):
        for c in range(0, columns, WIDTH):
            strided_product(out + (r * columns + c), left + r * across, right + c, columns, across, along, steps, add)


@inlined
def multiply(out: Any, left: Any, stride: int, right: Any, rows: int, steps: int, columns: int, add: bool) -> None:
    """`product` for a `left` with dense rows."""
    product(out, left, stride, 1, right, rows, steps, columns, add)


@inlined
def multiply_transposed(out: Any, left: Any, right: Any, steps: int, columns: int, add: bool) -> None:
    """The same for `left` [steps, 32] transposed."""
    product(out, left, 1, WIDTH, right, WIDTH, steps, columns, add)


@function
def stage(target: Any, x: Rows, head: int, first: int, count: int) -> None:
    """[32, width] from `count` tokens, with zeros for the rest."""
    width = padded(x.width)
    for j in range(WIDTH):
        if j < count:
            fetch(row_of(x, head, first + WIDTH + j), x.width >> x.is_bf16)
            copy_row(target + j * width, x, row_of(x, head, first + j))
        else:
            clear(target + j * width, width)


@function
def transpose(target: Any, source: Any, width: int) -> None:
    """[width, 32] from [32, width], both padded."""
    for d in range(0, width, WIDTH):
        transpose_square(target + d * WIDTH, WIDTH, source + d, padded(width))
