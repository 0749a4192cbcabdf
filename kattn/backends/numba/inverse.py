"""`inverse`, in fp32: all of a matrix's iterations while it is in the cache."""

from typing import Any

from torch import Tensor

from kattn.backends.numba.launching import NO_ROWS, Kernel, Rows, dense, function, inlined, rows
from kattn.backends.numba.matrices import add_row, clear, copy_row, product, row_of
from kattn.backends.numba.products import transpose_square
from kattn.backends.numba.vectors import WIDTH, floats, ints, load, padded, store, take_ticket
from kattn.runtime import fresh

_KEPT = 5  # matrices of a step: Z, P = A Z, U = P - 7 I, V = 15 I + P U, and W = (13 I - P V) / 4. The next Z is Z W.


def forward(matrix: Tensor, start: Tensor, iterations: int) -> Tensor:
    return _run(matrix, start, iterations, None)[0]


def backward(matrix: Tensor, start: Tensor, iterations: int, grad: Tensor) -> list[Tensor]:
    """Of `start` and of `matrix`. The steps are taken again, which is quicker than storing them."""
    return _run(matrix, start, iterations, dense(grad))


def _run(matrix: Tensor, start: Tensor, iterations: int, grad: Tensor | None) -> list[Tensor]:
    matrix, start, count = dense(matrix), dense(start), len(matrix)
    results = [fresh(*matrix.shape) for _ in range(1 if grad is None else 2)]
    scratch = (_KEPT * (1 if grad is None else iterations) + 7) * padded(matrix.shape[1]) ** 2
    tensors = rows(matrix), rows(start), NO_ROWS if grad is None else rows(grad), rows(results[0]), rows(results[-1])
    _iterate(count, 4 * iterations * matrix.numel() * matrix.shape[1], scratch, count, iterations, *tensors)
    return results


@function
def _affine(target: Any, source: Any, factor: float, diagonal: float, n: int) -> None:
    for d in range(0, n * n, WIDTH):
        store(target + d, load(source + d) * factor)
    for d in range(n):
        target[d * (n + 1)] += diagonal


@inlined
def _times(out: Any, left: Any, right: Any, n: int) -> None:
    product(out, left, n, 1, right, n, n, n, False)


@inlined
def _left_transposed(out: Any, left: Any, right: Any, n: int, add: bool) -> None:
    product(out, left, 1, n, right, n, n, n, add)


@function
def _right_transposed(out: Any, left: Any, right: Any, spare: Any, n: int, add: bool) -> None:
    for i in range(0, n, WIDTH):
        for j in range(0, n, WIDTH):
            transpose_square(spare + (j * n + i), n, right + (i * n + j), n)
    product(out, left, n, 1, spare, n, n, n, add)


@function
def _take(target: Any, x: Rows, head: int, n: int) -> None:
    clear(target + x.width * n, (n - x.width) * n)
    for i in range(x.width):
        copy_row(target + i * n, x, row_of(x, head, i))


@function
def _give(x: Rows, head: int, source: Any, n: int) -> None:
    for i in range(x.width):
        add_row(x, row_of(x, head, i), source + i * n, 1.0, False)


@Kernel
def _iterate(
    counter: int,
    scratch: int,
    count: int,
    iterations: int,
    matrix: Rows,
    start: Rows,
    grad: Rows,
    out: Rows,
    grad_matrix: Rows,
) -> None:
    """Without `grad`, `out` gets the inverse. With it, the gradient of `start`."""
    n = padded(matrix.width)
    size, a = n * n, floats(scratch)
    latest, grad_a, grad_p, grad_v, h, spare = (
        a + size,
        a + 2 * size,
        a + 3 * size,
        a + 4 * size,
        a + 5 * size,
        a + 6 * size,
    )
    steps, stride = a + 7 * size, _KEPT * size if grad.address else 0
    while True:
        head = take_ticket(ints(counter))
        if head >= count:
            return
        _take(a, matrix, head, n)
        _take(latest, start, head, n)
        for step in range(iterations):
            z = steps + step * stride
            p, u, v, w = z + size, z + 2 * size, z + 3 * size, z + 4 * size
            _affine(z, latest, 1.0, 0.0, n)
            _times(p, a, z, n)
            _affine(u, p, 1.0, -7.0, n)
            _times(v, p, u, n)
            _affine(v, v, 1.0, 15.0, n)
            _times(w, p, v, n)
            _affine(w, w, -0.25, 3.25, n)
            _times(latest, z, w, n)
        if grad.address:
            _take(latest, grad, head, n)
            clear(grad_a, size)
            for step in range(iterations - 1, -1, -1):
                z = steps + step * stride
                p, u, v, w = z + size, z + 2 * size, z + 3 * size, z + 4 * size
                _affine(grad_p, latest, 1.0, 0.0, n)
                _left_transposed(h, z, grad_p, n, False)
                _right_transposed(latest, grad_p, w, spare, n, False)
                _affine(h, h, -0.25, 0.0, n)  # the gradient of P V
                _left_transposed(grad_v, p, h, n, False)
                _left_transposed(grad_p, p, grad_v, n, False)
                _right_transposed(grad_p, h, v, spare, n, True)
                _right_transposed(grad_p, grad_v, u, spare, n, True)
                _right_transposed(grad_a, grad_p, z, spare, n, True)
                _left_transposed(latest, a, grad_p, n, True)
            _give(grad_matrix, head, grad_a, n)
        _give(out, head, latest, n)
