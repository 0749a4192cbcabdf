"""What the ranks that share a sequence exchange. Rank r holds the r-th stretch of it, and all make the same calls."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kattn.ops.attend import Partial, merge
from kattn.runtime import eager

Group = Any
"""A `torch.distributed` process group, or None."""


@eager
def gather(x: Tensor, group: Group) -> Tensor:
    """[ranks, ...]: every rank's `x`. Its gradient is the sum of what every rank sends back."""
    return _Gather.apply(x, group)


def total(x: Tensor, group: Group) -> Tensor:
    return x if group is None else gather(x, group).sum(0)


def counts(own: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """The sum of `own` over earlier ranks, and over all."""
    every = gather(own, group)
    return every[: dist.get_rank(group)].sum(0), every.sum(0)


def merged(part: Partial, group: Group, *, earlier: bool = False) -> Partial:
    """Attention over the keys of all ranks, or of the `earlier` ones, from that over this rank's."""
    if group is None:
        return part
    every = gather(torch.cat([part[0].to(part[1].dtype), part[1][..., None]], -1), group)
    outs, lses = every[..., :-1], every[..., -1]
    if earlier:  # masked and not cut, so that the first rank joins the backward exchange too
        seen = (torch.arange(len(every), device=every.device) < dist.get_rank(group)).view(-1, *[1] * part[1].ndim)
        outs, lses = torch.where(seen[..., None], outs, 0), torch.where(seen, lses, -math.inf)
    return merge(*zip(outs, lses))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group, every = group, x.new_empty(dist.get_world_size(group), *x.shape)
        dist.all_gather(list(every), x.contiguous(), group)
        return every

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=ctx.group)
        return grad[dist.get_rank(ctx.group)], None
