"""`attend` without a causal mask. The long side is split across programs, so a few rows still fill the card."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kattn.backends.triton.common import (
    DTYPES,
    FLOOR,
    LOG2E,
    ceil_div,
    is_hopper,
    load_rows,
    merge_parts,
    on_device,
    padded,
    part_length,
    product,
    store_normalised,
    store_rows,
    strided,
)

_SIZES = ["heads", "group", "queries", "keys", "part"]


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return product(a.to(DTYPE), b.to(DTYPE), acc)


@triton.jit
def _load_bias(
    bias: tl.tuple, b: tl.tensor, h: tl.tensor, columns: tl.tensor, valid: tl.tensor, BIASED: tl.constexpr
) -> tl.tensor:
    if BIASED:
        return tl.load(bias[0] + b * bias[1] + h * bias[2] + columns * bias[3], mask=valid, other=-float("inf")) * LOG2E
    else:
        return tl.where(valid, 0.0, -float("inf"))


@triton.jit
def _place(length: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's batch row, head and positions, and those positions as flat rows of [parts, B, heads, length]."""
    blocks = tl.cdiv(length, BLOCK)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    positions = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    flat = (tl.program_id(1) * (tl.num_programs(0) // blocks) + head) * length + positions
    return head // heads, head % heads, positions, flat


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    bias: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    part: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BIASED: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    b, h, rows, flat = _place(queries, heads, ROWS)
    q = load_rows(query, b, h, rows, rows < queries, D, DP).to(DTYPE)
    level, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, VP], tl.float32)
    first = tl.program_id(1) * part
    for start in range(first, tl.minimum(first + part, keys), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        valid = columns < keys
        logits = _dot(q, load_rows(key, b, h // group, columns, valid, D, DP).T, None, DTYPE) * (scale * LOG2E)
        logits += _load_bias(bias, b, h // group, columns, valid, BIASED)[None, :]
        risen = tl.maximum(level, tl.max(logits, 1))
        weights, old = tl.exp2(logits - risen[:, None]), tl.exp2(level - risen)
        sums = _dot(weights, load_rows(value, b, h // group, columns, valid, V, VP), sums * old[:, None], DTYPE)
        total, level = total * old + tl.sum(weights, 1), risen
    store_normalised(out, lse, flat, rows < queries, sums, total, level, V)


@triton.jit
def _load_lse(lse: tl.tensor, rows: tl.tensor, valid: tl.tensor) -> tl.tensor:
    own = tl.load(lse + rows, mask=valid, other=-float("inf"))
    return tl.where(own == -float("inf"), float("inf"), own * LOG2E)  # a row that saw no key weighs nothing


@triton.jit(do_not_specialize=_SIZES)
def _query_gradients(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    bias: tl.tuple,
    grad_out: tl.tuple,
    lse: tl.tensor,
    baseline: tl.tensor,
    grad_query: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    part: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BIASED: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    b, h, rows, flat = _place(queries, heads, ROWS)
    real, own = rows < queries, (b * heads + h) * queries + rows
    q, grad = (
        load_rows(query, b, h, rows, real, D, DP).to(DTYPE),
        load_rows(grad_out, b, h, rows, real, V, VP).to(DTYPE),
    )
    level, base = _load_lse(lse, own, real), tl.load(baseline + own, mask=real, other=0.0)
    sums = tl.zeros([ROWS, DP], tl.float32)
    first = tl.program_id(1) * part
    for start in range(first, tl.minimum(first + part, keys), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        valid = columns < keys
        k, v = (
            load_rows(key, b, h // group, columns, valid, D, DP),
            load_rows(value, b, h // group, columns, valid, V, VP),
        )
        logits = (
            _dot(q, k.T, None, DTYPE) * (scale * LOG2E)
            + _load_bias(bias, b, h // group, columns, valid, BIASED)[None, :]
        )
        sums = _dot(tl.exp2(logits - level[:, None]) * (_dot(grad, v.T, None, DTYPE) - base[:, None]), k, sums, DTYPE)
    store_rows(grad_query, flat, real, sums * scale, D)


@triton.jit(do_not_specialize=_SIZES)
def _key_gradients(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    bias: tl.tuple,
    grad_out: tl.tuple,
    lse: tl.tensor,
    baseline: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    grad_bias: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    part: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    BIASED: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    b, kv, columns, flat = _place(keys, heads // group, COLUMNS)
    valid = columns < keys
    k, v = (
        load_rows(key, b, kv, columns, valid, D, DP).to(DTYPE),
        load_rows(value, b, kv, columns, valid, V, VP).to(DTYPE),
    )
    offsets = _load_bias(bias, b, kv, columns, valid, BIASED)
    of_keys, of_values = tl.zeros([COLUMNS, DP], tl.float32), tl.zeros([COLUMNS, VP], tl.float32)
    of_bias = tl.zeros([COLUMNS], tl.float32)
    first = tl.program_id(1) * part
    for member in range(group):
        h = kv * group + member
        for start in range(first, tl.minimum(first + part, queries), ROWS):
            rows = start + tl.arange(0, ROWS)
            real, own = rows < queries, (b * heads + h) * queries + rows
            level = _load_lse(lse, own, real)
            q, grad = load_rows(query, b, h, rows, real, D, DP), load_rows(grad_out, b, h, rows, real, V, VP)
            weights = tl.exp2(_dot(k, q.T, None, DTYPE) * (scale * LOG2E) + offsets[:, None] - level[None, :])
            of_values = _dot(weights, grad, of_values, DTYPE)
            base = tl.load(baseline + own, mask=real, other=0.0)
            grad_logits = weights * (_dot(v, grad.T, None, DTYPE) - base[None, :])
            of_keys = _dot(grad_logits, q, of_keys, DTYPE)
            of_bias += tl.sum(grad_logits, 1)
    store_rows(grad_key, flat, valid, of_keys * scale, D)
    store_rows(grad_value, flat, valid, of_values, V)
    tl.store(grad_bias + flat, of_bias, mask=valid)


@triton.jit(do_not_specialize=["heads", "queries"])
def _baselines(
    out: tl.tuple,
    grad_out: tl.tuple,
    grad_lse: tl.tensor,
    baseline: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    V: tl.constexpr,
    VP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    b, h, rows, flat = _place(queries, heads, 64)
    real = rows < queries
    # Rounded as the products will see it, so that the two cancel where they should.
    grad = load_rows(grad_out, b, h, rows, real, V, VP).to(DTYPE).to(tl.float32)
    products = tl.sum(load_rows(out, b, h, rows, real, V, VP).to(tl.float32) * grad, 1)
    tl.store(baseline + flat, products - tl.load(grad_lse + flat, mask=real), mask=real)


def baselines(out: Tensor, grad_out: Tensor, grad_lse: Tensor, dtype: torch.dtype) -> Tensor:
    """out · grad_out - grad_lse: what a softmax's backward pass subtracts from each row."""
    batch, heads, queries, width = out.shape
    result = grad_lse.new_empty(batch, heads, queries)
    tensors = (strided(out), strided(grad_out), grad_lse.contiguous(), result)
    _baselines[(batch * heads * ceil_div(queries, 64),)](*tensors, heads, queries, width, padded(width), DTYPES[dtype])
    return result


class _Launch:
    def __init__(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> None:
        # Features and landmarks come in fp32; the tokens set the precision of the products.
        self.dtype = key.dtype if query.dtype == torch.float32 else query.dtype
        offsets = key[..., 0] if bias is None else bias.expand(key.shape[:3])
        self.inputs = (*(strided(x.to(self.dtype)) for x in (query, key, value)), (offsets, *offsets.stride()))
        self.sizes = (query.shape[1], query.shape[1] // key.shape[1], query.shape[2], key.shape[2])
        dim, width = key.shape[3], value.shape[3]
        self.constants = (dim, padded(dim), width, padded(width), bias is not None, DTYPES[self.dtype])
        self.row_bytes = self.dtype.itemsize * padded(max(dim, width))
        self.roomy = self.row_bytes <= 128  # whether large tiles fit in registers
        self.stages = 3 if self.roomy else 2
        # A program holds `held` tokens of one side, and takes `step` of the other at a time.
        self.held = 64 if self.row_bytes <= 256 else 32
        self.step = self.held if is_hopper() else 32

    def split(self, held: Tensor, block: int, length: int, step: int) -> tuple[tuple[int, int], int]:
        """The grid and the part length, for programs that hold a block of `held` and walk along `length`."""
        programs = held.shape[0] * held.shape[1] * ceil_div(held.shape[2], block)
        part = part_length(length, programs, step)
        return (programs, ceil_div(length, part)), part


def _parts(x: Tensor, count: int, width: int) -> Tensor:
    return x.new_empty(count, *x.shape[:3], width, dtype=x.dtype if count == 1 else torch.float32)


def _summed(parts: Tensor, like: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0).to(like.dtype)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    is_causal: bool,
) -> tuple[Tensor, Tensor]:
    with on_device(query):
        launch = _Launch(query, key, value, bias)
        rows, columns = (128 if query.shape[2] > 64 else 64, 64) if launch.roomy else (launch.held, launch.step)
        grid, part = launch.split(query, rows, key.shape[2], columns)
        outs = _parts(query, grid[1], value.shape[3])
        lses = outs.new_empty(outs.shape[:-1], dtype=torch.float32)
        _forward[grid](
            *launch.inputs,
            outs,
            lses,
            scale,
            *launch.sizes,
            part,
            *launch.constants,
            rows,
            columns,
            num_stages=launch.stages,
        )
        return merge_parts(outs, lses, query.dtype)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    scale: float,
    is_causal: bool,
    wanted: list[bool],
) -> list[Tensor]:
    with on_device(query):
        launch = _Launch(query, key, value, bias)
        held, step = launch.held, launch.step
        inputs = (*launch.inputs, strided(grad_out), lse.contiguous(), baselines(out, grad_out, grad_lse, launch.dtype))
        grid, part = launch.split(query, held, key.shape[2], step)
        grad_query = _parts(query, grid[1] if wanted[0] else 1, query.shape[3])
        if wanted[0]:
            _query_gradients[grid](
                *inputs, grad_query, scale, *launch.sizes, part, *launch.constants, held, step, num_stages=launch.stages
            )
        grid, part = launch.split(key, held, query.shape[2], step)
        grads = [_parts(x, grid[1], x.shape[3]) for x in (key, value)]
        grads.append(lse.new_empty(grid[1], *key.shape[:3]))
        _key_gradients[grid](
            *inputs, *grads, scale, *launch.sizes, part, *launch.constants, step, held, num_stages=launch.stages
        )
    return [_summed(parts, like) for parts, like in zip((grad_query, *grads), (query, key, value, lse))]
