"""The one matrix product under every kernel: a few rows by 32 columns, summed in registers."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from kattn.backends.numba.vectors import (
    F32,
    FLOATS,
    I32,
    INTS,
    WIDTH,
    broadcast,
    builtin,
    call,
    constant,
    fetch_line,
    greater,
    halves,
    vector,
)

_FEATURES = (binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)
# ROWS × _VECTORS sums, their operands and a broadcast must fit the register file.
LANES, ROWS, _VECTORS = (16, 8, 2) if "+avx512bw" in _FEATURES else (8, 6, 2) if "+avx2" in _FEATURES else (4, 6, 4)
BAND = 8 if ROWS == 8 else 4  # rows where they must divide 32
# Multiplies pairs of int16 and adds each pair: twice fp32's products an instruction. With VNNI, LLVM fuses the sum.
PAIR_DOT = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}.get(LANES)

_FLOATS, _INTS, _PAIRS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
_INDEX = ir.IntType(64)


def _load(b: Any, p: Any, offset: int) -> Any:
    return b.load(_at(b, p, offset), align=4)


def _at(b: Any, p: Any, offset: int) -> Any:
    return b.bitcast(b.gep(p, [_INDEX(offset)]), _FLOATS.as_pointer())


def _multiply_add(b: Any, x: Any, y: Any, total: Any) -> Any:
    return call(b, f"llvm.fmuladd.v{LANES}f32", _FLOATS, x, y, total)


def _row_numbers(b: Any, rows: Any) -> list[Any]:
    return [b.sext(b.load(b.gep(rows, [_INDEX(r)])), _INDEX) for r in range(ROWS)]


def _product(b: Any, is_narrow: bool, lefts: list[Any], right: Any, loops: tuple[Any, ...], finish: Any) -> None:
    """Σ over runs and their steps of left[r][run · steps + step] × right[run · run_stride + step · stride :]."""
    runs, run_stride, steps, stride, ahead, *along = loops
    kind = _INTS if is_narrow else _FLOATS
    for column in range(0, WIDTH, LANES * _VECTORS):
        sums = [[cgutils.alloca_once(b, kind) for _ in range(_VECTORS)] for _ in lefts]
        for total in (total for row in sums for total in row):
            b.store(constant(0, kind), total)
        with cgutils.for_range(b, runs) as run, cgutils.for_range(b, steps) as step:
            line = b.gep(right, [b.add(b.mul(run.index, run_stride), b.mul(step.index, stride))])
            columns = [_load(b, line, column + c * LANES) for c in range(_VECTORS)]
            for offset in range(-(-column // 16) * 16, column + LANES * _VECTORS, 16) if ahead is not None else ():
                fetch_line(b, b.gep(line, [b.add(ahead, _INDEX(offset))]))
            place = b.mul(step.index, along[0]) if along else b.add(b.mul(run.index, steps), step.index)
            for left, row in zip(lefts, sums):
                x = broadcast(b, b.load(b.gep(left, [place])), LANES)
                for y, total in zip(columns, row):
                    if is_narrow:
                        pairs = call(b, str(PAIR_DOT), _INTS, b.bitcast(x, _PAIRS), b.bitcast(y, _PAIRS))
                        b.store(b.add(b.load(total), pairs), total)
                    else:
                        b.store(_multiply_add(b, x, y, b.load(total)), total)
        for r, row in enumerate(sums):
            for c, total in enumerate(row):
                finish(r, column + c * LANES, b.sitofp(b.load(total), _FLOATS) if is_narrow else b.load(total))


def _either(b: Any, is_narrow: Any, *product: Any) -> None:
    if PAIR_DOT is None:
        _product(b, False, *product)
        return
    with b.if_else(is_narrow) as branches:
        for branch, narrow in zip(branches, (True, False)):
            with branch:
                _product(b, narrow, *product)


_N = types.intp


def _gather(b: Any, out: Any, out_stride: Any, operands: tuple[Any, ...], adjust: Any) -> None:
    left, rows, left_stride, right, stride, steps, ahead, is_narrow = operands
    lefts = [b.gep(left, [b.mul(row, left_stride)]) for row in _row_numbers(b, rows)]

    def finish(r: int, column: int, x: Any) -> None:
        b.store(adjust(r, column, x), _at(b, b.gep(out, [b.mul(out_stride, _INDEX(r))]), column), align=4)

    _either(b, is_narrow, lefts, right, (_INDEX(1), _INDEX(0), steps, stride, ahead), finish)


@builtin(types.none, None, _N, None, None, _N, None, _N, _N)
def gather_product(b: Any, out: Any, out_stride: Any, *operands: Any) -> None:
    """out[r] = left[rows[r]] @ right in fp32, given `left`, `rows`, its stride, `right`, its stride and the steps."""
    _gather(b, out, out_stride, (*operands, None, ir.IntType(1)(0)), lambda r, column, x: x)


@builtin(types.none, None, _N, None, None, None, None, _N, None, _N, _N, _N, types.boolean)
def scaled_product(b: Any, out: Any, out_stride: Any, row_scales: Any, columns: Any, *operands: Any) -> None:
    """`gather_product`, of int16 pairs if the last operand says so, times row_scales[rows[r]].

    `columns` holds a further scale for each column, and then a bias for each.
    """

    def adjust(r: int, column: int, x: Any) -> Any:
        row = b.sext(b.load(b.gep(operands[1], [_INDEX(r)])), _INDEX)
        x = b.fmul(x, broadcast(b, b.load(b.gep(row_scales, [row])), LANES))
        return _multiply_add(b, x, _load(b, columns, column), _load(b, columns, WIDTH + column))

    _gather(b, out, out_stride, operands, adjust)


@builtin(types.none, None, None, _N, None, None, _N, None, _N, _N, _N, _N, _N, types.boolean)
def scatter_product(b: Any, out: Any, rows: Any, out_stride: Any, factors: Any, left: Any, *rest: Any) -> None:
    """out[rows[r]] += factors[r] · left[r] @ right, given the stride of `left`, `right`, its loops and the format."""
    left_stride, right, *loops, is_narrow = rest
    lefts = [b.gep(left, [b.mul(left_stride, _INDEX(r))]) for r in range(ROWS)]

    def finish(r: int, column: int, x: Any) -> None:
        row = b.gep(out, [b.mul(b.sext(b.load(b.gep(rows, [_INDEX(r)])), _INDEX), out_stride)])
        factor = broadcast(b, b.load(b.gep(factors, [_INDEX(r)])), LANES)
        b.store(_multiply_add(b, x, factor, _load(b, row, column)), _at(b, row, column), align=4)

    _either(b, is_narrow, lefts, right, tuple(loops), finish)


@builtin(types.none, None, None, None, _N, _N, _N, _N, types.boolean)
def strided_product(
    b: Any, out: Any, left: Any, right: Any, stride: Any, across: Any, along: Any, steps: Any, add: Any
) -> None:
    """out[r] (+)= Σ_s left[r · across + s · along] × right[s] for BAND rows, in fp32. Both have rows `stride` apart."""

    def finish(r: int, column: int, x: Any) -> None:
        row = b.gep(out, [b.mul(stride, _INDEX(r))])
        b.store(b.fadd(x, b.select(add, _load(b, row, column), constant(0.0, _FLOATS))), _at(b, row, column), align=4)

    lefts = [b.gep(left, [b.mul(across, _INDEX(r))]) for r in range(BAND)]
    _product(b, False, lefts, right, (_INDEX(1), _INDEX(0), steps, stride, None, along), finish)


@builtin(types.none, None, _N, None, _N)
def transpose_square(b: Any, target: Any, target_stride: Any, source: Any, stride: Any) -> None:
    """[32, 32], a square of registers at a time."""
    lanes, count = LANES, _INDEX(WIDTH // LANES)
    masks = [ir.Constant(_INTS, [start + i // 2 + i % 2 * lanes for i in range(lanes)]) for start in (0, lanes // 2)]
    with cgutils.for_range(b, count) as down, cgutils.for_range(b, count) as right:
        row, column = (b.mul(loop.index, _INDEX(lanes)) for loop in (down, right))
        parts = [
            _load(b, b.gep(source, [b.add(b.mul(b.add(row, _INDEX(r)), stride), column)]), 0) for r in range(lanes)
        ]
        for _ in range(lanes.bit_length() - 1):  # perfect shuffles
            parts = [b.shuffle_vector(x, y, mask) for x, y in zip(parts, parts[lanes // 2 :]) for mask in masks]
        for r, x in enumerate(parts):
            b.store(x, _at(b, b.gep(target, [b.add(b.mul(b.add(column, _INDEX(r)), target_stride), row)]), 0), align=4)


def _reduce_rows(b: Any, p: Any, combine: Any) -> Any:
    """Lane r gets row r of [ROWS, 32], combined. Folding the rows together takes half the steps of each alone."""
    parts = [b.load(b.bitcast(b.gep(p, [_INDEX(r % ROWS * WIDTH)]), FLOATS.as_pointer()), align=4) for r in range(8)]
    parts, run = [combine(*halves(b, x)) for x in parts], WIDTH // 2
    while run > 1:
        parts, run = parts * (2 if len(parts) == 1 else 1), run // 2
        lanes = [[i + shift for i in range(WIDTH) if i % (2 * run) < run] for shift in (0, run)]
        masks = [ir.Constant(ir.VectorType(I32, WIDTH // 2), each) for each in lanes]
        parts = [combine(*(b.shuffle_vector(x, y, mask) for mask in masks)) for x, y in zip(parts[::2], parts[1::2])]
    return b.shuffle_vector(parts[0], parts[0], ir.Constant(INTS, list(range(WIDTH))))


@builtin(vector, None)
def row_totals(b: Any, p: Any) -> Any:
    return _reduce_rows(b, p, b.fadd)


@builtin(vector, None)
def row_peaks(b: Any, p: Any) -> Any:
    return _reduce_rows(b, p, lambda x, y: greater(b, x, y))
