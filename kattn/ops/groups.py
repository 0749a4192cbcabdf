"""Sums over labelled rows."""

import torch
from torch import Tensor

from kattn.runtime import add_rows


def group_sums(x: Tensor, labels: Tensor, count: int) -> Tensor:
    """[N, count, ...] from `x` [N, L, ...] and `labels` [N, L]."""
    slots = labels + count * torch.arange(len(x), device=x.device)[:, None]
    sums = add_rows(x.new_zeros(len(x) * count, *x.shape[2:]), slots.flatten(), x.flatten(0, 1))
    return sums.unflatten(0, (len(x), count))


def group_means(x: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[N, count, D], zero for an empty group, and the sizes [N, count, 1]."""
    sizes = group_sums(torch.ones_like(x[..., :1]), labels, count)
    return group_sums(x, labels, count) / sizes.clamp(min=1), sizes


def group_softmax(logits: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Weights [N, L] that sum to one in each group, and the groups' log-sum-exps [N, count], zero if empty."""
    peak = logits.new_zeros(len(logits), count).scatter_reduce_(1, labels, logits.detach(), "amax", include_self=False)
    weights = (logits - peak.gather(1, labels)).exp()
    total = group_sums(weights, labels, count)
    total = torch.where(total == 0, 1, total)
    return weights / total.gather(1, labels), peak + total.log()
