"""Sums and extremes of labelled rows."""

import torch
from torch import Tensor

from kattn.ops.eager import kernels_for
from kattn.runtime import add_rows


def group_sums(x: Tensor, labels: Tensor, count: int) -> Tensor:
    """[N, count, ...] from `x` [N, L, ...] and `labels` [N, L]."""
    slots = labels + count * torch.arange(len(x), device=x.device)[:, None]
    sums = add_rows(x.new_zeros(len(x) * count, *x.shape[2:]), slots.flatten(), x.flatten(0, 1))
    return sums.unflatten(0, (len(x), count))


def group_means(x: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[N, count, D], zero for an empty group, and the sizes [N, count, 1]."""
    means, sizes = head_means(x[:, None], labels, count)
    return means[:, 0], sizes[:, 0]


def head_means(x: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`group_means` in fp32 or wider for `x` [B, H, L, D], whose heads share `labels`. Label `count` is left out."""
    return kernels_for("groups", x, x).means(x, labels, count)


def extremes(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The least and the greatest [B, H, 1, D] of the tokens in `mask` [B, L]; infinite if there are none."""
    return kernels_for("groups", x, x).extremes(x, mask)


def group_softmax(logits: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Weights [N, L] that sum to one in each group, and the groups' log-sum-exps [N, count], zero if empty."""
    peak = logits.new_zeros(len(logits), count).scatter_reduce_(1, labels, logits.detach(), "amax", include_self=False)
    weights = (logits - peak.gather(1, labels)).exp()
    total = group_sums(weights, labels, count)
    total = torch.where(total == 0, 1, total)
    return weights / total.gather(1, labels), peak + total.log()
