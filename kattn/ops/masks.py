"""Padding masks: [B, L], true for a real token."""

import math

import torch
from torch import Tensor

from kattn.ops import ranks
from kattn.runtime import can_branch, group_rows, wide

# Rows with a smaller norm vanish exactly under a weight of zero, forward and backward.
_HARMLESS_NORM = 1e5


def checked_mask(name: str, mask: Tensor | None, x: Tensor) -> Tensor | None:
    """A user's mask for the tokens of `x` [B, H, L, D], as booleans on its device."""
    if mask is None:
        return None
    if mask.shape != (x.shape[0], x.shape[2]):
        raise ValueError(
            f"{name} must have shape {[x.shape[0], x.shape[2]]}, not {list(mask.shape)}; "
            "for a dense mask or bias, use Exact with attn_mask"
        )
    checkable = mask.dtype != torch.bool and not torch.compiler.is_compiling()
    if checkable and (mask.is_floating_point() or can_branch(mask)) and ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} must be true or 1 for a real token and false or 0 for padding, not an additive mask")
    return mask.to(x.device, torch.bool)


def mask_to_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """[B, 1, L]: zero for a real token, minus infinity for padding."""
    return None if mask is None else torch.where(mask, 0.0, -math.inf).to(wide(dtype))[:, None]


def _harmless(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=wide(x.dtype)) < _HARMLESS_NORM


def scrub(x: Tensor, mask: Tensor | None, *, keep_harmless: bool = False) -> Tensor:
    """Clear the padded rows of `x` [B, H, L, D] of NaN and huge values, without a copy if there are none."""
    if mask is None:
        return x
    if can_branch(x):
        suspects = x.detach() if x.numel() < 2**20 else x.detach().transpose(1, 2)[~mask]  # picking has its own cost
        if torch.linalg.vector_norm(suspects) < _HARMLESS_NORM:
            return x
    keep = mask[:, None, :, None]
    return torch.where(keep | _harmless(x) if keep_harmless else keep, x, 0)


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the padded rows of `x` [B, H, L, D], which may be overwritten."""
    if mask is None:
        return x
    if x.requires_grad or not can_branch(x):
        return torch.where(mask[:, None, :, None], x, 0)
    rows, positions = (~mask).nonzero(as_tuple=True)
    x[rows, :, positions] = 0
    return x


def true_mask(mask: Tensor | None, x: Tensor) -> Tensor:
    """`mask`, or for None a full one for the tokens of `x`."""
    return torch.ones(x.shape[0], x.shape[2], dtype=torch.bool, device=x.device) if mask is None else mask


def masked_mean(x: Tensor, mask: Tensor | None, group: ranks.Group = None) -> Tensor:
    """[B, H, 1, D]: the mean over real tokens of a scrubbed `x`, in fp32 or wider; zero if there are none."""
    if mask is None and group is None:
        return x.mean(2, keepdim=True, dtype=wide(x.dtype))
    real = true_mask(mask, x)[:, None, :, None]
    sums = (x * real.to(x.dtype)).sum(2, keepdim=True, dtype=wide(x.dtype))
    return ranks.total(sums, group) / ranks.total(real.sum(2, keepdim=True), group).clamp(min=1)


def running_count(mask: Tensor, group: ranks.Group = None) -> tuple[Tensor, Tensor]:
    """The real tokens up to and including each position [B, L], and in all [B, 1]."""
    places, own = mask.cumsum(1), mask.sum(1, keepdim=True)
    if group is None:
        return places, own
    earlier, every = ranks.counts(own, group)
    return places + earlier, every


def select_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """The tokens of `x` [B, H, L, D] that are in `mask` [L]."""
    return x if mask is None else x.index_select(2, mask.nonzero()[:, 0])


def real_first(mask: Tensor) -> Tensor:
    """[B, L]: the positions of each row's real tokens in order, then those of its padding."""
    return mask.to(torch.uint8).argsort(dim=1, descending=True, stable=True)


def take_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """Rows `positions` [B, N] of `x` [B, H, L, D]."""
    if can_branch(x):  # on a CPU this gradient is many times as fast; on a GPU its order of adding would vary
        labels = positions.expand(len(x), -1).repeat_interleave(x.shape[1], 0)
        return group_rows(x.flatten(0, 1), labels).unflatten(0, x.shape[:2])
    return x[torch.arange(x.shape[0], device=x.device)[:, None], :, positions].transpose(1, 2)
