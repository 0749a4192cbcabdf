"""`torch.func.grad` and `vmap` over code that looks at its data, or whose kernels need plain tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def as_one_step(fn: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """`fn(*tensors)`. A gradient runs it again under plain autograd, and `vmap` once for each entry."""
    wanted = [x is not None and x.requires_grad for x in tensors]

    def run(*inputs: Tensor | None) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            return (fn(*inputs),)
        with torch.enable_grad():  # or it might take another backend than its gradient will
            return (fn(*_leaves(inputs, wanted)).detach(),)

    return _Step.apply(run, *tensors)[0]


def _leaves(tensors: tuple[Any, ...], wanted: Any) -> list[Any]:
    return [x.detach().requires_grad_() if is_wanted else x for x, is_wanted in zip(tensors, wanted)]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(fn: Callable[..., tuple[Tensor, ...]], *tensors: Any) -> tuple[Tensor, ...]:
        return fn(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.fn = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        fn, wanted = ctx.fn, ctx.needs_input_grad[1:]

        def gradients(*inputs: Any) -> tuple[Tensor, ...]:
            if torch.is_grad_enabled():
                raise NotImplementedError("kattn has no second derivatives")
            with torch.enable_grad():
                leaves = _leaves(inputs, wanted)
                chosen = [x for x, is_wanted in zip(leaves, wanted) if is_wanted]
                return torch.autograd.grad(fn(*leaves), chosen, inputs[len(wanted) :], materialize_grads=True)

        found = iter(_Step.apply(gradients, *ctx.saved_tensors, *grads))
        return None, *(next(found) if is_wanted else None for is_wanted in wanted)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], fn: Any, *tensors: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        results = [
            _Step.apply(fn, *(x if dim is None else x.select(dim, n) for x, dim in zip(tensors, in_dims[1:])))
            for n in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*results))), (0,) * len(results[0])
