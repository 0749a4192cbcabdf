"""Small fp32 matrices in scratch memory. Their rows come in multiples of `BAND`, and their columns of 32."""

from typing import Any

from kattn.backends.numba.launching import Rows, function, inlined
from kattn.backends.numba.products import BAND, strided_product, transpose_square
from kattn.backends.numba.tables import fetch, row_of
from kattn.backends.numba.vectors import WIDTH, full, load, load_first, store, store_first


@inlined
def whole(width: int) -> int:
    return (width + WIDTH - 1) // WIDTH * WIDTH


@function
def _multiply(
    out: Any, left: Any, right: Any, rows: int, steps: int, columns: int, across: int, along: int, add: bool
) -> None:
    for r in range(0, rows, BAND):
        for c in range(0, columns, WIDTH):
            strided_product(out + (r * columns + c), left + r * across, right + c, columns, across, along, steps, add)


@inlined
def multiply(out: Any, left: Any, stride: int, right: Any, rows: int, steps: int, columns: int, add: bool) -> None:
    """out [rows, columns] = left [rows, steps] @ right [steps, columns], added to what it held if `add`."""
    _multiply(out, left, right, rows, steps, columns, stride, 1, add)


@inlined
def multiply_transposed(out: Any, left: Any, right: Any, steps: int, columns: int, add: bool) -> None:
    """The same for `left` [steps, 32] transposed."""
    _multiply(out, left, right, WIDTH, steps, columns, 1, WIDTH, add)


@inlined
def copy_row(target: Any, source: Any, width: int) -> None:
    """Padded with zeros."""
    for d in range(0, width, WIDTH):
        store(target + d, load_first(source + d, width - d))


@inlined
def add_row(target: Any, source: Any, width: int, factor: Any, add: bool) -> None:
    for d in range(0, width, WIDTH):
        old = load_first(target + d, width - d) if add else full(0)
        store_first(target + d, load(source + d) * factor + old, width - d)


@function
def stage(target: Any, x: Rows, head: int, first: int, count: int) -> None:
    """[32, width] from `count` tokens, with zeros for the rest."""
    for j in range(WIDTH):
        fetch(row_of(x, head, first + WIDTH + j), x.width)
        for d in range(0, x.width, WIDTH):
            row = load_first(row_of(x, head, first + j) + d, x.width - d if j < count else 0)
            store(target + (j * whole(x.width) + d), row)


@function
def transpose(target: Any, source: Any, width: int) -> None:
    """[width, 32] from [32, width], both padded."""
    for d in range(0, width, WIDTH):
        transpose_square(target + d * WIDTH, source + d, whole(width))
