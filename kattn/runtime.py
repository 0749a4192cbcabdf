"""What the primitives and the backends need to know about where and how they run."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

LOG2E = 1.4426950408889634  # exp2 is about three times as fast as exp on CPUs
SINKS = 4  # trained decoders park spare weight on their first keys: Xiao et al. 2023, "Attention Sinks"
NARROW_PEAK = 32767.0  # of a token's key, and of its value, in a ring of int16
HEADROOM = 56.0  # bits that a scan's features may rise above their level; fp32 has as much again for sums

F = TypeVar("F", bound=Callable[..., Any])


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums, biases and log-sum-exps: never less than fp32."""
    return torch.promote_types(dtype, torch.float32)


def widen(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype))


def is_transformed() -> bool:
    """Whether tensors are wrapped by `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def in_graph() -> bool:
    """Whether torch.compile, torch.export or torch.jit.trace is following the call."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_recorded() -> bool:
    """Whether the graph is kept for other inputs, with no guard to say when it no longer holds."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_for_onnx() -> bool:
    return is_recorded() and _in_onnx_export()


def _in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


# `assume_constant_result`, without importing dynamo, which would otherwise always answer no.
vars(_in_onnx_export)["_dynamo_marked_constant"] = True


def is_surely(fact: Any) -> bool:
    """Whether a comparison of sizes holds for all that torch.export allows. Asking it directly would fix the sizes."""
    if not torch.compiler.is_exporting():
        return bool(fact)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(fact)


def can_branch(x: Tensor) -> bool:
    """Whether Python may look at `x` for free: no device to wait for and no graph to break."""
    return x.is_cpu and not in_graph() and not is_transformed()


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def tile_elements(device: torch.device) -> int:
    """The size of a temporary worth making: it stays in a CPU's caches, or keeps an accelerator busy."""
    return 2**18 * torch.get_num_threads() if device.type == "cpu" else 2**26


def spans(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def head_blocks(batch: int, heads: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Cover a [batch, heads] grid with blocks of at most `most` heads."""
    most = max(most, 1)
    return ((rows, part) for rows in spans(batch, max(most // heads, 1)) for part in spans(heads, most))


def in_slabs(fn: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Apply `fn` to [B, H, ...] tensors a few heads at a time, and join its results.

    On a CPU, faulting in a fresh full-size temporary costs more than the arithmetic done on it.
    """
    first = tensors[0]
    if not can_branch(first):
        return fn(*tensors)
    most = 2 * tile_elements(first.device)
    threads = torch.get_num_threads()  # the backward kernels share out whole heads
    for dim, least in enumerate((-(-threads // first.shape[1]), threads)):
        if first.numel() > most and first.shape[dim] > least:
            step = max(most * first.shape[dim] // first.numel(), least)
            parts = [in_slabs(fn, *slab) for slab in zip(*(x.split(step, dim) for x in tensors))]
            return tuple(torch.cat(column, dim) for column in zip(*parts))
    return fn(*tensors)


def opaque(fake: Callable[..., Any]) -> Callable[[F], F]:
    """Make a function with data-dependent loops a single node for torch.compile.

    `fake` gives empty results of the right shapes. Eager calls skip the dispatcher.
    """

    def decorate(fn: F) -> F:
        @functools.wraps(fn)
        def contiguous(*args: Any) -> Any:
            result = fn(*args)
            return result.contiguous() if isinstance(result, Tensor) else type(result)(x.contiguous() for x in result)

        op = torch.library.custom_op(f"kattn::{fn.__name__.lstrip('_')}", contiguous, mutates_args=())
        op.register_fake(fake)

        @functools.wraps(fn)
        def call(*args: Any) -> Any:
            return op(*args) if torch.compiler.is_compiling() else fn(*args)

        return cast(F, call)

    return decorate


def eager(fn: F) -> F:
    """Keep torch.compile out of a function whose shapes depend on the data, without importing it up front."""

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        return (torch.compiler.disable(fn) if torch.compiler.is_compiling() else fn)(*args)

    return cast(F, call)


def fake_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = query.shape[:-1]
    return query.new_empty(*rows, value.shape[-1]), query.new_empty(rows, dtype=wide(query.dtype))


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """total[index] += rows, in place, adding in the same order on every run."""
    return total.index_put_((index,), rows, accumulate=True) if total.is_cuda else total.index_add_(0, index, rows)


def group_rows(table: Tensor, labels: Tensor) -> Tensor:
    """[N, L, ...]: for each of `labels` [N, L], its row of `table` [N, count, ...]."""
    slots = labels + table.shape[1] * torch.arange(len(table), device=table.device)[:, None]
    return table.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, labels.shape)


def inverse_order(order: Tensor) -> Tensor:
    """The permutations [N, L] that undo `order`."""
    return order.scatter(1, order, torch.arange(order.shape[1], device=order.device).expand_as(order))


def fresh(*shape: int) -> Tensor:
    """An empty fp32 tensor on the CPU. NumPy asks for huge pages, which fault in several times as fast."""
    count = math.prod(shape)
    if count < 2**20:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = np.empty(count + 16, np.float32)
    return torch.from_numpy(memory[-memory.ctypes.data // 4 % 16 :][:count].reshape(shape))


def new_output(query: Tensor, width: int) -> Tensor:
    """[B, H, Lq, width] in fp32 or wider, with tokens before heads in memory, as a model's next step wants them."""
    batch, heads, length, _ = query.shape
    shape, dtype = (batch, length, heads, width), wide(query.dtype)
    is_plain = query.is_cpu and dtype == torch.float32
    return (fresh(*shape) if is_plain else query.new_empty(shape, dtype=dtype)).transpose(1, 2)


def recomputed(fn: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """`fn(*tensors)`, which saves only its inputs and runs again in the backward pass."""
    return _Recomputed.apply(fn, *tensors) if needs_grad(*tensors) else fn(*tensors)


class _Recomputed(torch.autograd.Function):
    """`torch.utils.checkpoint` needs hooks that `torch.func` forbids, and takes seconds to import."""

    @staticmethod
    def forward(ctx: Any, fn: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.fn = fn
        ctx.save_for_backward(*tensors)
        return fn(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [x.detach().requires_grad_(wanted) for x, wanted in zip(ctx.saved_tensors, ctx.needs_input_grad[1:])]
        with torch.enable_grad(), torch.autocast(leaves[0].device.type, enabled=False):
            outs, grads = zip(*((out, grad) for out, grad in zip(ctx.fn(*leaves), grads) if out.requires_grad))
            found = iter(torch.autograd.grad(outs, [x for x in leaves if x.requires_grad], grads, allow_unused=True))
        return None, *(next(found) if x.requires_grad else None for x in leaves)
