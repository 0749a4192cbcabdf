"""`means` and `extremes`."""

import math

import torch
from torch import Tensor

from kattn.runtime import add_rows, in_slabs, widen


def means(x: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    x, (batch, heads, _, dim), slots = widen(x), x.shape, count + 1
    places = labels[:, None] + torch.arange(0, batch * heads * slots, slots, device=x.device).view(batch, heads, 1)
    if x.stride(1) < x.stride(2):  # tokens before heads, as projections leave them: flatten without a copy
        x, places = x.transpose(1, 2), places.transpose(1, 2)

    def summed(rows: Tensor) -> Tensor:
        sums = add_rows(x.new_zeros(batch * heads * slots, *rows.shape[1:]), places.flatten(), rows)
        return sums.view(batch, heads, slots, -1)[:, :, :count]

    sizes = summed(x.new_ones(places.numel()))
    return summed(x.reshape(-1, dim)) / sizes.clamp(min=1), sizes


def extremes(x: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    def within(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return (x - bias).amin(2, keepdim=True), (x + bias).amax(2, keepdim=True)

    if mask is None:
        return x.amin(2, keepdim=True), x.amax(2, keepdim=True)
    return in_slabs(within, x, torch.where(mask, 0.0, -math.inf).to(x.dtype)[:, None].expand(x.shape[:3])[..., None])
