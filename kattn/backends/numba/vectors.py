"""A vector of 32 floats and a raw pointer, as Numba values. LLVM splits the vector over the registers there are.

Comparing vectors gives an integer with a bit for each lane. Numba ships LLVM, so nothing here needs a compiler.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

WIDTH = 32
F32, I32 = ir.FloatType(), ir.IntType(32)
FLOATS, INTS, BITS = (ir.VectorType(kind, WIDTH) for kind in (F32, I32, ir.IntType(1)))
_WORDS, _SHORTS = ir.VectorType(I32, WIDTH // 2), ir.VectorType(ir.IntType(16), WIDTH)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's lowest bits
_EXP2 = (0.0013276472, 0.009675541, 0.05550713, 0.2402212, 0.69314694, 1.0000001)  # on ±1/2, to 2e-7
_EXP2_RANGE = 100.0


@register_jitable(forceinline=True, _nrt=False)
def padded(width: int) -> int:
    """To whole vectors, in kernels and in Python alike."""
    return (width + WIDTH - 1) // WIDTH * WIDTH


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("kattn.Vector")


class Pointer(types.CPointer):
    """Unlike an array it has no reference count, and `+` moves it."""


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
register_model(Pointer)(models.PointerModel)
vector, float_pointer, int_pointer = Vector(), Pointer(types.float32), Pointer(types.int32)


def call(b: Any, name: str, result: Any, *args: Any) -> Any:
    return b.call(cgutils.get_or_insert_function(b.module, ir.FunctionType(result, [a.type for a in args]), name), args)


def constant(x: Any, kind: Any = FLOATS) -> Any:
    return ir.Constant(kind, [x] * kind.count)


def broadcast(b: Any, x: Any, count: int = WIDTH) -> Any:
    one = b.insert_element(ir.Constant(ir.VectorType(x.type, count), None), x, I32(0))
    return b.shuffle_vector(one, one, constant(0, ir.VectorType(I32, count)))


def halves(b: Any, x: Any) -> list[Any]:
    half = x.type.count // 2
    lanes = ir.VectorType(I32, half)
    return [b.shuffle_vector(x, x, ir.Constant(lanes, list(range(start, start + half)))) for start in (0, half)]


def _cast(context: Any, b: Any, x: Any, given: Any, wanted: Any) -> Any:
    if wanted == vector and given != vector:
        return broadcast(b, context.cast(b, x, given, types.float32))
    return x if wanted is None else context.cast(b, x, given, wanted)


def _emitter(emit: Callable[..., Any], kinds: tuple[Any, ...]) -> Callable[..., Any]:
    def lower(context: Any, b: Any, signature: Any, args: Any) -> Any:
        result = emit(b, *(_cast(context, b, *arg) for arg in zip(args, signature.args, kinds)))
        return context.get_dummy_value() if signature.return_type == types.none else result

    return lower


def builtin(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that emits IR callable from kernels. Arguments are cast to `kinds`; None takes anything."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def stub(*args: Any) -> None:
            raise TypeError(f"{emit.__name__} runs only inside a kernel")

        def typer(self: Any, args: Any, _: Any) -> Any:
            return result(*(types.unliteral(arg) for arg in args))

        template = type(emit.__name__, (templates.AbstractTemplate,), {"key": stub, "generic": typer})
        templates.infer_global(stub, types.Function(template))
        lower_builtin(stub, *[types.Any] * len(kinds))(_emitter(emit, kinds))
        return stub

    return decorate


def _operator(symbols: list[Any], result: Any, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        return result if left == vector and isinstance(right, Vector | types.Number) else None

    for symbol in symbols:
        type_callable(symbol)(lambda _: typer)
        for right in (Vector, types.Number):
            lower_builtin(symbol, Vector, right)(_emitter(emit, (vector, vector)))


_operator([operator.add, operator.iadd], vector, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_operator([operator.sub], vector, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_operator([operator.mul], vector, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_operator([operator.truediv], vector, lambda b, x, y: b.fdiv(x, y))
_operator([operator.gt], types.uint32, lambda b, x, y: b.bitcast(b.fcmp_ordered(">", x, y), I32))


@type_callable(operator.add)
def _type_move(_: Any) -> Any:
    return lambda left, right: left if isinstance(left, Pointer) and isinstance(right, types.Integer) else None


lower_builtin(operator.add, Pointer, types.Integer)(_emitter(lambda b, p, n: b.gep(p, [n]), (None, types.intp)))


@builtin(float_pointer, types.intp)
def floats(b: Any, address: Any) -> Any:
    return b.inttoptr(address, F32.as_pointer())


@builtin(int_pointer, types.intp)
def ints(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I32.as_pointer())


@builtin(types.intp, None)
def take_ticket(b: Any, counter: Any) -> Any:
    """The next number from a counter that threads share."""
    return b.sext(b.atomic_rmw("add", counter, I32(1), "monotonic"), ir.IntType(64))


@builtin(vector, vector)
def full(b: Any, x: Any) -> Any:
    return x


@builtin(vector, None)
def load(b: Any, p: Any) -> Any:
    return b.load(b.bitcast(p, FLOATS.as_pointer()), align=4)


@builtin(types.none, None, vector)
def store(b: Any, p: Any, x: Any) -> None:
    b.store(x, b.bitcast(p, FLOATS.as_pointer()), align=4)


def _first(b: Any, count: Any, kind: Any = INTS) -> Any:
    return b.icmp_signed("<", ir.Constant(kind, list(range(kind.count))), broadcast(b, count, kind.count))


@builtin(types.uint32, types.int32)
def first_lanes(b: Any, count: Any) -> Any:
    """The bits of the lanes below `count`, which may be any number."""
    return b.bitcast(_first(b, count), I32)


@builtin(vector, None, types.int32)
def load_first(b: Any, p: Any, count: Any) -> Any:
    """Zeros from lane `count` on, which are not read."""
    return call(b, f"llvm.masked.load.v{WIDTH}f32.p0", FLOATS, p, I32(4), _first(b, count), constant(0.0))


@builtin(types.none, None, vector, types.int32)
def store_first(b: Any, p: Any, x: Any, count: Any) -> None:
    call(b, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), x, p, I32(4), _first(b, count))


@builtin(vector, None, types.int32)
def load_bf16(b: Any, p: Any, words: Any) -> Any:
    """`load_first` for words that each hold two."""
    name = f"llvm.masked.load.v{WIDTH // 2}i32.p0"
    pairs = call(b, name, _WORDS, p, I32(4), _first(b, words, _WORDS), constant(0, _WORDS))
    return b.bitcast(b.shl(b.zext(b.bitcast(pairs, _SHORTS), INTS), constant(16, INTS)), FLOATS)


@builtin(types.none, None, vector, types.int32)
def store_bf16(b: Any, p: Any, x: Any, words: Any) -> None:
    """Rounds to the nearest, and ties to even, as torch does."""
    bits, shift = b.bitcast(x, INTS), constant(16, INTS)
    rounded = b.lshr(b.add(b.add(bits, constant(0x7FFF, INTS)), b.and_(b.lshr(bits, shift), constant(1, INTS))), shift)
    shorts = b.trunc(b.select(b.fcmp_unordered("uno", x, x), constant(0x7FC0, INTS), rounded), _SHORTS)
    name = f"llvm.masked.store.v{WIDTH // 2}i32.p0"
    call(b, name, ir.VoidType(), b.bitcast(shorts, _WORDS), p, I32(4), _first(b, words, _WORDS))


def fetch_line(b: Any, p: Any) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), p, I32(0), I32(3), I32(1))


prefetch = builtin(types.none, None)(fetch_line)


@builtin(vector, types.uint32, vector, vector)
def where(b: Any, lanes: Any, x: Any, y: Any) -> Any:
    return b.select(b.bitcast(lanes, BITS), x, y)


def greater(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@builtin(vector, vector, vector)
def maximum(b: Any, x: Any, y: Any) -> Any:
    """`y` where either is NaN."""
    return greater(b, x, y)


def _across(b: Any, x: Any, combine: Callable[..., Any]) -> Any:
    while x.type.count > 1:
        x = combine(*halves(b, x))
    return b.extract_element(x, I32(0))


@builtin(types.float32, vector)
def total(b: Any, x: Any) -> Any:
    return _across(b, x, b.fadd)


@builtin(types.float32, vector)
def peak(b: Any, x: Any) -> Any:
    return _across(b, x, lambda x, y: greater(b, x, y))


@builtin(vector, vector)
def exp2(b: Any, x: Any) -> Any:
    """Zero below 2 ** -100, which keeps products off denormals, and at most 2 ** 100."""
    limit, rounder = constant(_EXP2_RANGE), constant(_ROUNDER + 127)
    capped = b.select(b.fcmp_ordered("<", limit, x), limit, x)
    rounded = b.fadd(capped, rounder)
    fraction, y = b.fsub(capped, b.fsub(rounded, rounder)), constant(_EXP2[0])
    for term in _EXP2[1:]:
        y = call(b, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, y, fraction, constant(term))
    y = b.fmul(y, b.bitcast(b.shl(b.bitcast(rounded, INTS), constant(23, INTS)), FLOATS))
    return b.select(b.fcmp_ordered("<", x, constant(-_EXP2_RANGE)), constant(0.0), y)


def _rounded(b: Any, x: Any) -> Any:
    return b.bitcast(b.fadd(x, constant(_ROUNDER), flags=["contract"]), INTS)


def _paired(b: Any, low: Any, high: Any) -> Any:
    return b.or_(b.and_(low, constant(0xFFFF, low.type)), b.shl(high, constant(16, low.type)))


@builtin(types.none, None, vector)
def store_pairs(b: Any, p: Any, x: Any) -> None:
    """Rounds to int16, and writes 16 words that each hold lanes j and j + 16."""
    words = _paired(b, *halves(b, _rounded(b, x)))
    b.store(words, b.bitcast(p, words.type.as_pointer()), align=4)


@builtin(vector, vector, vector, types.boolean)
def with_half(b: Any, words: Any, x: Any, is_high: Any) -> Any:
    """`words` with the high or the low half of each replaced by `x`, rounded to int16."""
    words, x = b.bitcast(words, INTS), _rounded(b, x)
    return b.bitcast(b.select(is_high, _paired(b, words, x), _paired(b, x, b.lshr(words, constant(16, INTS)))), FLOATS)


@builtin(vector, vector, types.boolean)
def half(b: Any, words: Any, is_high: Any) -> Any:
    """The int16 in the high or the low half of each word."""
    words, shift = b.bitcast(words, INTS), constant(16, INTS)
    return b.sitofp(b.ashr(b.select(is_high, words, b.shl(words, shift)), shift), FLOATS)


@builtin(types.uint32, None, types.int32)
def with_bit(b: Any, p: Any, bit: Any) -> Any:
    """The lanes of 32 integers at `p` that have this bit set."""
    words = b.and_(b.load(b.bitcast(p, INTS.as_pointer()), align=4), broadcast(b, b.shl(I32(1), bit)))
    return b.bitcast(b.icmp_unsigned("!=", words, constant(0, INTS)), I32)


@builtin(types.uint32, None, types.int32, types.int32)
def above(b: Any, p: Any, limit: Any, count: Any) -> Any:
    """The lanes of `count` integers at `p` that exceed `limit`, which is not negative."""
    words = call(b, f"llvm.masked.load.v{WIDTH}i32.p0", INTS, p, I32(4), _first(b, count), constant(0, INTS))
    return b.bitcast(b.icmp_signed(">", words, broadcast(b, limit)), I32)


@builtin(types.int32, types.uint32)
def count_bits(b: Any, x: Any) -> Any:
    return b.ctpop(x)


@builtin(types.int32, types.uint32)
def lowest_bit(b: Any, x: Any) -> Any:
    return b.cttz(x, ir.IntType(1)(0))
