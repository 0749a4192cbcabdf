"""Landmarks that are means of consecutive real tokens."""

import torch
from torch import Tensor

from kattn.ops.runtime import can_branch, wide


def segment_means(x: Tensor, mask: Tensor | None, count: int) -> Tensor:
    """[B, H, count, D] in fp32 or wider, from a scrubbed `x` [B, H, L, D].

    Real token r of n falls in segment ⌊r · count / n⌋. With n ≤ count each is its own landmark, and the rest are zero.
    """
    batch, _, length, _ = x.shape
    if mask is None:
        if length % count == 0:
            return x.unflatten(2, (count, -1)).mean(3, dtype=wide(x.dtype))
        mask = torch.ones(batch, length, dtype=torch.bool, device=x.device)
    ranks = mask.cumsum(1)
    real = ranks[:, -1:]
    stretch = real.clamp(min=count)
    segments = torch.where(mask, (ranks - 1) * count // stretch, count)
    edges = torch.minimum((torch.arange(count + 1, device=x.device) * stretch + count - 1) // count, real)
    sizes = edges.diff().clamp(min=1)[:, None, :, None]
    if can_branch(x):
        return _scatter_sums(x, segments, count + 1)[:, :, :count] / sizes
    # A product, because a GPU's scatter adds in a different order on every run.
    members = segments[:, None, None] == torch.arange(count, device=x.device)[:, None]
    weights = (1 / sizes).to(x.dtype)
    return (torch.where(members, weights, 0) @ x).to(wide(x.dtype)) / (weights.to(wide(x.dtype)) * sizes)


def _scatter_sums(x: Tensor, segments: Tensor, count: int) -> Tensor:
    batch, heads, _, dim = x.shape
    slots = segments[:, None] + count * torch.arange(batch * heads).view(batch, heads, 1)
    if x.stride(1) < x.stride(2):  # tokens before heads, as projections leave them: flatten without a copy
        x, slots = x.transpose(1, 2), slots.transpose(1, 2)
    sums = x.new_zeros(batch * heads * count, dim).index_add(0, slots.flatten(), x.reshape(-1, dim))
    return sums.view(batch, heads, count, dim)
