"""Landmarks that are means of consecutive real tokens."""

from typing import Any

import torch
from torch import Tensor

from kattn.ops.groups import head_means
from kattn.ops.masks import running_count, take_tokens, true_mask
from kattn.ops.ranks import Group, total
from kattn.runtime import can_branch, head_blocks, needs_grad, tile_elements, wide


class Segments:
    """Real token r of a row's n falls in segment ⌊r · count / n⌋, or with n ≤ count in segment r."""

    def __init__(self, like: Tensor, mask: Tensor | None, count: int, group: Group = None) -> None:
        length = like.shape[2]
        self.count, self.labels, self.group = count, None, group
        if mask is None and group is None and not torch.compiler.is_compiling() and length % count == 0:
            self.sizes = like.new_full((1, 1, count, 1), length // count, dtype=wide(like.dtype))
            return
        mask = true_mask(mask, like)
        ranks, real = running_count(mask, group)
        stretch = real.clamp(min=count)
        self.labels = torch.where(mask, (ranks - 1) * count // stretch, count)  # padding has a segment of its own
        edges = torch.minimum((torch.arange(count + 1, device=like.device) * stretch + (count - 1)) // count, real)
        self.sizes = edges.diff().to(wide(like.dtype))[:, None, :, None]

    def tap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A scrubbed `x` [B, H, L, D] to use in its place, and its means [B, H, count, D] in fp32 or wider.

        The means' gradient is added in place to the one that comes back for `x`, which must be no one else's.
        """
        x, means = _Tap.apply(x, self) if needs_grad(x) and not torch.compiler.is_compiling() else (x, self.means(x))
        return x, total(means, self.group)

    def means(self, x: Tensor) -> Tensor:
        if can_branch(x):
            run = x.shape[2] // self.count
            labels = torch.arange(x.shape[2], device=x.device)[None] // run if self.labels is None else self.labels
            means, own = head_means(x, labels, self.count)
            return means if self.group is None else means * own / self.sizes.clamp(min=1)
        if self.labels is None:
            return x.unflatten(2, (self.count, -1)).mean(3, dtype=wide(x.dtype))
        sizes = self.sizes.clamp(min=1)
        # A product, because a GPU's scatter adds in a different order on every run.
        members = self.labels[:, None, None] == torch.arange(self.count, device=x.device)[:, None]
        weights = (1 / sizes).to(x.dtype)
        return (torch.where(members, weights, 0) @ x) / (weights * sizes)

    def spread(self, grad_means: Tensor, grad: Tensor) -> Tensor:
        shares = (grad_means / self.sizes.clamp(min=1)).to(grad.dtype)
        if self.labels is None:
            grad.unflatten(2, (self.count, -1)).add_(shares[:, :, :, None])
            return grad
        shares = torch.nn.functional.pad(shares, (0, 0, 0, 1))
        for rows, heads in head_blocks(len(grad), grad.shape[1], tile_elements(grad.device) // grad.shape[2:].numel()):
            grad[rows, heads].add_(take_tokens(shares[rows, heads], self.labels[rows]))
        return grad


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        ctx.segments = segments
        return x.view_as(x), segments.means(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_means: Tensor) -> tuple[Tensor, None]:
        return ctx.segments.spread(grad_means, grad), None
