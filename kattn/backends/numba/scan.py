"""The causal scan, 32 tokens at a time. Features lie down the rows and tokens along the lanes, in scratch only.

Writers' features are relative to a level for each feature. A writer too far above it ends the chunk, and raises the
level for the next, so no bit of an output depends on a later token.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from kattn.backends import sweeps
from kattn.backends.numba.launching import Kernel, Rows, dense, function, inlined
from kattn.backends.numba.matrices import add_row, clear, multiply, multiply_transposed, row_of, stage, transpose
from kattn.backends.numba.products import BAND
from kattn.backends.numba.vectors import (
    WIDTH,
    exp2,
    first_lanes,
    floats,
    full,
    ints,
    load,
    lowest_bit,
    maximum,
    padded,
    peak,
    store,
    take_ticket,
    total,
    where,
)
from kattn.runtime import HEADROOM, LOG2E, fresh, widen

_OUTPUT, _QUERY_GRADIENTS, _KEY_GRADIENTS = range(3)


class _Side(NamedTuple):
    tokens: Rows
    bias: Rows
    vectors: Rows
    scalars: Rows
    group: int  # query heads to each of its own


class _State(NamedTuple):
    """Addresses, for features padded to `rows`, and the sizes."""

    projections: int  # [rows, D], in bits; or 0 if the tokens are the logarithms themselves
    sums: int  # [H, rows, Dv]
    totals: int
    levels: int
    features: int
    rows: int


class _Scan(sweeps.Scan):
    def attend(self, queries: sweeps.Side, carried: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        out, lse, _ = self._sweep(queries, self.keys, carried, _OUTPUT)
        return out.to(self.query.dtype), lse

    def gradients(self, readers: sweeps.Side, writers: sweeps.Side, carried: tuple[Tensor, ...], reverse: bool) -> Any:
        vectors, _, tokens = self._sweep(readers, writers, carried, _KEY_GRADIENTS if reverse else _QUERY_GRADIENTS)
        return tokens.to(self.query.dtype), vectors.to(self.query.dtype)

    def baselines(self, out: Tensor, grad_out: Tensor, grad_lse: Tensor) -> Tensor:
        return (widen(out)[..., None, :] @ widen(grad_out)[..., None])[..., 0, 0] - grad_lse

    def _sweep(
        self, readers: sweeps.Side, writers: sweeps.Side, carried: tuple[Tensor, ...], mode: int
    ) -> list[Tensor]:
        (batch, heads, length, dim), (features, width) = self.query.shape, carried[0].shape[2:]
        spare, held = -features % WIDTH, []

        def flat(x: Tensor) -> Rows:
            held.append(x := dense((x if x.ndim == 4 else x[..., None]).flatten(0, 1)))
            step = -x.stride(1) if mode == _KEY_GRADIENTS else x.stride(1)
            return Rows(x.data_ptr() + 4 * (length - 1) * max(-step, 0), x.stride(0), step, x.shape[2])

        widths = (0 if mode == _QUERY_GRADIENTS else width, 1, 0 if mode == _OUTPUT else dim)
        results = [fresh(batch, heads, length, size) for size in widths]
        sides = [_Side._make([*map(flat, side), heads // side.tokens.shape[1]]) for side in (readers, writers)]
        table = F.pad(self.projections * (self.root * LOG2E), (0, -dim % WIDTH, 0, spare)).contiguous()
        state = [F.pad(carried[0], (0, -width % WIDTH, 0, spare)), *(F.pad(x, (0, spare)) for x in carried[1:])]
        state = [x.contiguous() for x in state]
        addresses = (table.data_ptr() if self.projections.shape[1] else 0, *(x.data_ptr() for x in state))
        scratch = (4 * (padded(dim) + padded(width)) + 3 * (features + spare) + 4 * WIDTH) * WIDTH
        tasks, layout = batch * heads, _State(*addresses, features, features + spare)  # type: ignore[call-arg]
        work = 4 * self.query.numel() * features
        _sweep(tasks, work, scratch, tasks, length, mode, *sides, layout, self.root**2, *map(flat, results))
        carried[0].copy_(state[0][:, :, :features, :width])
        for old, new in zip(carried[1:], state[1:]):
            old.copy_(new[:, :, :features])
        return [results[0], results[1][..., 0], results[2]]


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    query, key, value, projections, bias, summary, weight, scale = arguments
    return _Scan(query, key, value, projections, bias, scale).forward(summary, weight)


def backward(*arguments: Any) -> list[Tensor]:
    query, key, value, projections, bias, *saved, _, scale = arguments
    return _Scan(query, key, value, projections, bias, scale).backward(*saved)


@inlined
def _lanes(target: Any, x: Rows, head: int, start: int, count: int, missing: float) -> Any:
    store(target, missing)
    for j in range(count):
        target[j] = row_of(x, head, start + j)[0]
    return load(target)


@function
def _logs(logs: Any, side: _Side, head: int, start: int, count: int, state: _State, tokens: Any, across: Any) -> None:
    """[rows, 32] in bits, without the bias. Leaves the tokens staged."""
    dim = side.tokens.width
    stage(tokens, side.tokens, head // side.group, start, count)
    transpose(across, tokens, dim)
    if state.projections:
        multiply(
            logs,
            floats(state.projections),
            padded(dim),
            across,
            (state.features + BAND - 1) // BAND * BAND,
            dim,
            WIDTH,
            False,
        )
    else:
        for f in range(0, state.features * WIDTH, WIDTH):
            store(logs + f, load(across + f) * LOG2E)


@function
def _write(written: Any, bias: Any, count: int, state: _State, sums: Any, totals: Any, levels: Any, width: int) -> int:
    """Turn the writers' logs into features, after raising the levels if the first asks it. Returns how many fit."""
    while True:
        most = full(-math.inf)
        for f in range(state.features):
            most = maximum(load(written + f * WIDTH) + load(bias) - levels[f], most)
        overflows = most > HEADROOM
        has_risen = False
        for f in range(state.features if overflows & 1 else 0):
            level = written[f * WIDTH] + bias[0]
            if level > levels[f]:
                fade = exp2(full(levels[f] - level))
                levels[f], totals[f], has_risen = level, totals[f] * peak(fade), True
                for d in range(f * width, (f + 1) * width, WIDTH):
                    store(sums + d, load(sums + d) * fade)
        if not has_risen:
            break
    kept = max(min(count, lowest_bit(overflows)), 1)
    for f in range(state.features):
        store(
            written + f * WIDTH,
            exp2(where(first_lanes(kept), load(written + f * WIDTH) + load(bias) - levels[f], -math.inf)),
        )
    return kept


@inlined
def _any_real(bias: Any) -> bool:
    """Whether any lane is not minus infinity, which a NaN is not."""
    return (full(-3e38) > bias) != first_lanes(WIDTH)


@inlined
def _keep_past(pairs: Any) -> None:
    """For [writers, readers]."""
    for j in range(WIDTH):
        store(pairs + j * WIDTH, where(first_lanes(j), 0, load(pairs + j * WIDTH)))


@Kernel
def _sweep(
    counter: int,
    scratch: int,
    heads: int,
    length: int,
    mode: int,
    readers: _Side,
    writers: _Side,
    state: _State,
    scale: float,
    outs: Rows,
    lses: Rows,
    grads: Rows,
) -> None:
    dim, width, features = padded(readers.tokens.width), padded(writers.vectors.width), state.features
    height = (features + BAND - 1) // BAND * BAND
    written = floats(scratch)
    read, grad_logs = written + state.rows * WIDTH, written + 2 * state.rows * WIDTH
    tokens = grad_logs + state.rows * WIDTH
    vectors = tokens + WIDTH * dim
    across = vectors + WIDTH * width
    found = across + WIDTH * (dim + width)
    pairs = found + WIDTH * (dim + width)
    bias, scalars, own = pairs + WIDTH * WIDTH, pairs + (WIDTH + 1) * WIDTH, pairs + (WIDTH + 2) * WIDTH
    while True:
        head = take_ticket(ints(counter))
        if head >= heads:
            return
        sums = floats(state.sums) + head * state.rows * width
        totals, levels, start = floats(state.totals) + head * state.rows, floats(state.levels) + head * state.rows, 0
        while start < length:
            count, writer, reader = min(length - start, WIDTH), head // writers.group, head // readers.group
            store(bias, _lanes(bias, writers.bias, writer, start, count, -math.inf) * LOG2E)
            has_writers = _any_real(load(bias))
            if has_writers:
                _logs(written, writers, head, start, count, state, tokens, across)
                count = _write(written, bias, count, state, sums, totals, levels, width)
                stage(vectors, writers.vectors, writer, start, count)
                _lanes(scalars, writers.scalars, writer, start, count, 0.0)

            shift = _lanes(own, readers.bias, reader, start, count, -math.inf) * -LOG2E
            if not _any_real(load(own)):
                clear(found, dim + width)
                for j in range(count):
                    add_row(outs, row_of(outs, head, start + j), found, 1.0, False)
                    add_row(grads, row_of(grads, head, start + j), found, 1.0, False)
                    row_of(lses, head, start + j)[0] = -math.inf
            else:
                _logs(read, readers, head, start, count, state, tokens, across)
                if mode == _OUTPUT:  # otherwise one side's bias holds the log-sum-exp, which normalises the weights
                    shift = full(2 * sweeps.FLOOR)
                    for f in range(features):
                        shift = maximum(load(read + f * WIDTH) + levels[f], shift)
                weight = full(0)
                for f in range(features):
                    x = exp2(load(read + f * WIDTH) + levels[f] - shift)
                    store(read + f * WIDTH, x)
                    weight += x * totals[f]

                if mode != _QUERY_GRADIENTS:
                    multiply_transposed(found, read, sums, features, width, False)
                    if has_writers:
                        multiply_transposed(pairs, written, read, features, WIDTH, False)
                        _keep_past(pairs)
                        multiply_transposed(found, pairs, vectors, WIDTH, width, True)
                        for j in range(WIDTH):
                            weight += load(pairs + j * WIDTH)
                    store(own, weight)
                    store(bias, shift)
                    for j in range(count):
                        share = 1.0 if mode != _OUTPUT else 1 / own[j] if own[j] != 0 else 0.0
                        add_row(outs, row_of(outs, head, start + j), found + j * width, share, False)
                        row_of(lses, head, start + j)[0] = (bias[j] + np.log2(own[j])) / LOG2E
                if mode != _OUTPUT:
                    stage(found, readers.vectors, reader, start, count)
                    transpose(across, found, readers.vectors.width)
                    extra = _lanes(own, readers.scalars, reader, start, count, 0.0)
                    multiply(grad_logs, sums, width, across, height, readers.vectors.width, WIDTH, False)
                    if has_writers:
                        multiply(pairs, vectors, width, across, WIDTH, readers.vectors.width, WIDTH, False)
                        for j in range(WIDTH):
                            store(pairs + j * WIDTH, extra * scalars[j] + load(pairs + j * WIDTH))
                        _keep_past(pairs)
                        multiply(grad_logs, written, WIDTH, pairs, height, WIDTH, WIDTH, True)
                    weight = full(0)
                    for f in range(features):
                        x = (extra * totals[f] + load(grad_logs + f * WIDTH)) * load(read + f * WIDTH)
                        store(grad_logs + f * WIDTH, x)
                        weight += x
                    # A key's bias holds -|k|² scale / 2.
                    store(own, weight * (-scale if mode == _KEY_GRADIENTS else 0.0))
                    if state.projections:
                        multiply_transposed(found, grad_logs, floats(state.projections), features, dim, False)
                    else:
                        for f in range(0, features, WIDTH):
                            transpose(across, grad_logs + f * WIDTH, WIDTH)
                            for j in range(WIDTH):
                                store(found + (j * dim + f), load(across + j * WIDTH))
                    for j in range(count):
                        target = row_of(grads, head, start + j)
                        add_row(grads, target, found + j * dim, 1 / LOG2E if state.projections else 1.0, False)
                        if state.projections and mode == _KEY_GRADIENTS:
                            add_row(grads, target, tokens + j * dim, own[j] * 1.0, True)

            if has_writers:
                multiply(sums, written, WIDTH, vectors, height, WIDTH, width, True)
                for f in range(features):
                    totals[f] += total(load(written + f * WIDTH) * load(scalars))
            start += count
