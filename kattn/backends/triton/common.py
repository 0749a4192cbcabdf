"""What the kernels share: addressing, precision, and merging partial results.

Inside kernels, logits and levels are in bits, for exp2.
"""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)  # a level below every real one, whose differences are still finite
PROGRAMS = 528  # enough to fill a large card four times over

# ROCm has no tf32x3, and most of its cards have no tf32.
_PRECISE = tl.constexpr("ieee" if torch.version.hip else "tf32x3")
ROUGH = tl.constexpr("ieee" if torch.version.hip else "tf32")

DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def capability() -> int:
    """Of the current NVIDIA card, such as 90 for Hopper; otherwise 0. Ask inside `on_device`."""
    if triton.knobs.runtime.interpret:
        return 0
    target = triton.runtime.driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else 0


def is_hopper() -> bool:
    """There, a product of 64 rows with another side under 64 can read outside shared memory: Triton's issue 11366.

    Fewer rows take other instructions, which are safe.
    """
    return capability() == 90


def padded(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 64 if is_hopper() else 16)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def strided(x: Tensor) -> tuple[Any, ...]:
    """A tensor [B, H, L, D] as a kernel's argument, with its first three strides."""
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1), x.stride(2)


def part_length(length: int, others: int, block: int) -> int:
    """How much of `length` each program takes, so that with `others` programs for each part the card is full."""
    parts = max(min(PROGRAMS // others, length // (4 * block)), 1)
    return ceil_div(ceil_div(length, parts), block) * block


def on_device(x: Tensor) -> Any:
    elsewhere = x.is_cuda and x.device.index != torch.cuda.current_device()
    return torch.cuda.device(x.device) if elsewhere else contextlib.nullcontext()


@triton.jit
def product(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """To fp32's precision, if that is what the operands have."""
    return tl.dot(a, b, acc, input_precision=_PRECISE)


@triton.jit
def load_rows(
    x: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, PADDED)
    pointers = x[0] + b * x[1] + h * x[2] + rows[:, None].to(tl.int64) * x[3] + columns[None, :]
    return tl.load(pointers, mask=valid[:, None] & (columns[None, :] < WIDTH), other=0.0)


@triton.jit
def load_flat(x: tl.tensor, rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """From a dense tensor, by its flat `rows`."""
    return load_rows((x, 0, 0, WIDTH), 0, 0, rows, valid, WIDTH, PADDED)


@triton.jit
def store_rows(x: tl.tensor, rows: tl.tensor, valid: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Into a dense tensor, by its flat `rows`."""
    columns = tl.arange(0, block.shape[1])
    mask = valid[:, None] & (columns[None, :] < WIDTH)
    tl.store(x + rows[:, None] * WIDTH + columns[None, :], block.to(x.dtype.element_ty), mask=mask)


@triton.jit
def store_normalised(
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    sums: tl.tensor,
    total: tl.tensor,
    level: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    seen = total != 0
    safe = tl.where(seen, total, 1.0)
    store_rows(out, rows, valid, sums * (1 / safe)[:, None], WIDTH)
    tl.store(lse + rows, tl.where(seen, (level + tl.log2(safe)) / LOG2E, -float("inf")), mask=valid)


@triton.jit(do_not_specialize=["parts", "count"])
def _merge(
    outs: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid = rows < count
    level, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, PADDED], tl.float32)
    source = rows
    for _ in range(parts):
        own = tl.load(lses + source, mask=valid, other=0.0) * LOG2E
        risen = tl.maximum(level, own)
        old, new = tl.exp2(level - risen), tl.exp2(own - risen)
        sums = sums * old[:, None] + load_flat(outs, source, valid, WIDTH, PADDED) * new[:, None]
        total, level = total * old + new, risen
        source += count
    store_normalised(out, lse, rows, valid, sums, total, level, WIDTH)


def merge_parts(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`merge` over the first dimension of dense tensors."""
    if len(outs) == 1:
        return outs[0].to(dtype), lses[0]
    out, lse = outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])
    width, rows = out.shape[-1], 8 if lse.numel() < 2**15 else 32
    _merge[(ceil_div(lse.numel(), rows),)](outs, lses, out, lse, len(outs), lse.numel(), width, padded(width), rows)
    return out, lse
