"""`routed_sums` from a bit for each pair of a query and a cluster.

A program lists a cluster's queries a span at a time, and gathers them into tiles. Only one program ever adds to a row,
cluster after cluster, so the result is the same on every run. Tensors are dense, with heads and rows flattened.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kattn import runtime
from kattn.backends.triton.common import LOG2E, ceil_div, load_flat, on_device, padded, store_rows
from kattn.backends.triton.routes import WORD

CEILING = tl.constexpr(runtime.CEILING)
SPAN = tl.constexpr(512)  # queries; at a tenth of them for a cluster, its tiles are nearly full


@triton.jit
def _list(bits: tl.tensor, slots: tl.tensor, cluster: tl.tensor, start: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Write to `slots` the places in one span that chose `cluster`, and count them."""
    places = start + tl.arange(0, SPAN)
    word = cluster // WORD
    chosen = (tl.load(bits + word * queries + places, mask=places < queries, other=0) >> (cluster - word * WORD)) & 1
    tl.debug_barrier()  # every thread is done with the last list, and its rows
    tl.store(slots + tl.cumsum(chosen, 0) - 1, places, mask=chosen != 0)
    tl.debug_barrier()
    return tl.sum(chosen)


@triton.jit
def _weights(logits: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.minimum(logits * LOG2E, CEILING))


@triton.jit
def _add_rows(x: tl.tensor, rows: tl.tensor, valid: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, block.shape[1])[None, :]
    tl.atomic_add(x + rows[:, None] * WIDTH + columns, block, mask=valid[:, None] & (columns < WIDTH), sem="relaxed")


@triton.jit(do_not_specialize=["queries", "clusters"])
def _by_query(
    inputs: tl.tuple,
    slots: tl.tensor,
    sums: tl.tensor,
    totals: tl.tensor,
    grad_query: tl.tensor,
    queries: tl.tensor,
    clusters: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """One span's `sums` and `totals`. Backward, those two hold their gradients, and it finds the queries'."""
    query, key, value, bias, shift, bits, firsts, sizes = inputs
    spans = tl.cdiv(queries, SPAN)
    n = (tl.program_id(0) // spans).to(tl.int64)
    bits += n * tl.cdiv(clusters, WORD) * queries
    slots += tl.program_id(0).to(tl.int64) * SPAN
    for cluster in range(clusters):
        count = _list(bits, slots, cluster, tl.program_id(0) % spans * SPAN, queries)
        first, size = tl.load(firsts + n * clusters + cluster), tl.load(sizes + n * clusters + cluster)
        mark = first + tl.arange(0, 1)
        mark_key, mark_value = load_flat(key, mark, mark >= 0, D, DP), load_flat(value, mark, mark >= 0, V, VP)
        for done in range(0, count, ROWS):
            real = done + tl.arange(0, ROWS) < count
            rows = n * queries + tl.load(slots + done + tl.arange(0, ROWS), mask=real, other=0)
            q, level = load_flat(query, rows, real, D, DP), tl.load(shift + rows, mask=real, other=float("inf"))
            # In full precision, as it has to cancel the landmark.
            total = -_weights(tl.sum(q * mark_key, 1) + tl.load(bias + first) - level)
            if BACKWARD:
                grad, grad_total = load_flat(sums, rows, real, V, VP), tl.load(totals + rows, mask=real, other=0.0)
                found = (total * (tl.sum(grad * mark_value, 1) + grad_total))[:, None] * mark_key
            else:
                found = total[:, None] * mark_value
            for start in range(0, size, COLUMNS):
                members = start + tl.arange(0, COLUMNS)
                columns, valid = first + 1 + members, members < size
                k, v = load_flat(key, columns, valid, D, DP), load_flat(value, columns, valid, V, VP)
                logits = tl.dot(q, k.T, input_precision=PRECISION) - level[:, None]
                weights = tl.where(valid[None, :], _weights(logits), 0.0)
                if BACKWARD:
                    weights *= tl.dot(grad, v.T, input_precision=PRECISION) + grad_total[:, None]
                    found = tl.dot(weights, k, found, input_precision=PRECISION)
                else:
                    found = tl.dot(weights, v, found, input_precision=PRECISION)
                    total += tl.sum(weights, 1)
            if BACKWARD:
                _add_rows(grad_query, rows, real, found, D)
            else:
                _add_rows(sums, rows, real, found, V)
                tl.atomic_add(totals + rows, total, mask=real, sem="relaxed")


@triton.jit(do_not_specialize=["queries", "clusters"])
def _by_cluster(
    inputs: tl.tuple,
    slots: tl.tensor,
    grad_sums: tl.tensor,
    grad_totals: tl.tensor,
    grads: tl.tuple,
    queries: tl.tensor,
    clusters: tl.tensor,
    D: tl.constexpr,
    DP: tl.constexpr,
    V: tl.constexpr,
    VP: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The gradients of one cluster's rows of the table. Its landmark is the first of them."""
    query, key, value, bias, shift, bits, firsts, sizes = inputs
    own = tl.program_id(0).to(tl.int64)
    n, first, size = own // clusters, tl.load(firsts + own), tl.load(sizes + own)
    bits += n * tl.cdiv(clusters, WORD) * queries
    slots += own * SPAN
    for start in range(0, size + 1, COLUMNS):
        members = start + tl.arange(0, COLUMNS)
        columns, valid = first + members, members <= size
        k, v = load_flat(key, columns, valid, D, DP), load_flat(value, columns, valid, V, VP)
        offsets, signs = tl.load(bias + columns, mask=valid, other=-float("inf")), tl.where(members == 0, -1.0, 1.0)
        of_keys, of_values = tl.zeros([COLUMNS, DP], tl.float32), tl.zeros([COLUMNS, VP], tl.float32)
        of_bias = tl.zeros([COLUMNS], tl.float32)
        for span in range(0, queries, SPAN):
            count = _list(bits, slots, tl.program_id(0) % clusters, span, queries)
            for done in range(0, count, ROWS):
                real = done + tl.arange(0, ROWS) < count
                rows = n * queries + tl.load(slots + done + tl.arange(0, ROWS), mask=real, other=0)
                q, grad = load_flat(query, rows, real, D, DP), load_flat(grad_sums, rows, real, V, VP)
                level = tl.load(shift + rows, mask=real, other=float("inf"))
                logits = tl.dot(k, q.T, input_precision="tf32x3") + offsets[:, None] - level[None, :]
                weights = _weights(logits) * signs[:, None]
                of_values = tl.dot(weights, grad, of_values, input_precision=PRECISION)
                pulls = tl.dot(v, grad.T, input_precision=PRECISION)
                weights *= pulls + tl.load(grad_totals + rows, mask=real, other=0.0)[None, :]
                of_keys = tl.dot(weights, q, of_keys, input_precision=PRECISION)
                of_bias += tl.sum(weights, 1)
        store_rows(grads[0], columns, valid, of_keys, D)
        store_rows(grads[1], columns, valid, of_values, V)
        tl.store(grads[2] + columns, of_bias, mask=valid)


class Routed(torch.autograd.Function):
    """Takes query, key, value, bias, shift, bits, each cluster's first row and its size.

    With `half`, the members' products are in TF32: fp16's precision, and the range that unnormalised weights need.
    """

    @staticmethod
    def forward(ctx: Any, half: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        inputs = tuple(x.contiguous() for x in inputs)
        ctx.save_for_backward(*inputs)
        query, _, value, _, _, bits, firsts, _ = inputs
        (heads, _, queries), dim, width = bits.shape, query.shape[1], value.shape[1]
        ctx.programs = heads * ceil_div(queries, SPAN.value)
        shape = (queries, len(firsts) // heads, dim, padded(dim), width, padded(width))
        ctx.sizes = (*shape, "tf32" if half else "tf32x3", 32, 32)
        sums, totals = value.new_zeros(len(query), width), value.new_zeros(len(query))
        slots = bits.new_empty(ctx.programs, SPAN.value)
        with on_device(query):
            _by_query[(ctx.programs,)](inputs, slots, sums, totals, sums, *ctx.sizes, False, num_stages=1)
        return sums, totals

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_sums: Tensor, grad_totals: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grad_query, *grads = map(torch.zeros_like, inputs[:4])
        bits, clusters = inputs[5], len(inputs[6])
        slots = bits.new_empty(max(ctx.programs, clusters), SPAN.value)
        shared = (inputs, slots, grad_sums.contiguous(), grad_totals.contiguous())
        with on_device(bits):
            _by_query[(ctx.programs,)](*shared, grad_query, *ctx.sizes, True, num_stages=1)
            _by_cluster[(clusters,)](*shared, tuple(grads), *ctx.sizes, num_stages=1)
        return None, grad_query, *grads, None, None, None, None
