"""The parts of a layer that depend on order. Both count real tokens of one document, so padding moves nothing."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.methods.state import CausalState
from kattn.ops import ranks
from kattn.ops.masks import real_first, take_tokens, true_mask
from kattn.runtime import can_branch, wide


def _document_order(mask: Tensor | None, segment_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """[B, L] each: positions by document with the padding last, and where along them a new document starts."""
    if segment_ids is None:
        assert mask is not None
        ids = (~mask).long()
    else:
        ids = segment_ids.long() if mask is None else segment_ids.long().masked_fill(~mask, 2**62)
    ids, order = ids.sort(dim=1, stable=True)
    return order, F.pad(ids.diff() != 0, (1, 0))


def token_positions(length: int, mask: Tensor | None, segment_ids: Tensor | None, device: torch.device) -> Tensor:
    """[B or 1, L]: how many real tokens of its document precede each token."""
    positions = torch.arange(length, device=device)[None]
    if segment_ids is None:
        return positions if mask is None else mask.cumsum(1) - mask.long()
    order, starts = _document_order(mask, segment_ids)
    return torch.empty_like(order).scatter(1, order, positions - (positions * starts).cummax(1).values)


def tokens_before(x: Tensor, mask: Tensor | None, state: CausalState | None, group: ranks.Group) -> Tensor | int:
    """[B, 1]: the real tokens that precede `x` [B, H, L, D], in earlier calls or on earlier ranks."""
    if group is not None:
        return ranks.counts(true_mask(mask, x).sum(1, keepdim=True), group)[0]
    if state is None or state.tokens is None:
        return 0
    if len(state.tokens) != len(x):
        raise ValueError(f"state has {len(state.tokens)} rows, but this call has {len(x)}")
    return state.tokens


def rotate(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """RoPE (Su et al. 2021) on [B, H, L, D], pairing dimension i with i + D/2."""
    half = x.shape[-1] // 2
    frequencies = base ** (torch.arange(half, device=x.device, dtype=wide(x.dtype)) / -half)
    angles = positions[:, None, :, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def convolve(value: Tensor, taps: Tensor, mask: Tensor | None, segment_ids: Tensor | None, is_causal: bool) -> Tensor:
    """Convolve `value` [B, H, L, D] along its tokens with `taps` [H, K]: centred, or ending at the token if causal."""
    if mask is None and segment_ids is None:
        return _convolve_dense(value, taps, is_causal)
    # Close up the padding and part the documents by more zeros than the taps can reach across.
    order, starts = _document_order(mask, segment_ids)
    batch, heads, length, dim = value.shape
    gaps = starts.cumsum(1) * taps.shape[1]
    slots = torch.empty_like(order).scatter(1, order, torch.arange(length, device=value.device) + gaps)
    spread = value.new_zeros(batch, length + (taps.shape[1] if segment_ids is None else int(gaps.max())), heads, dim)
    spread = spread.index_put((torch.arange(batch, device=value.device)[:, None], slots), value.transpose(1, 2))
    return take_tokens(_convolve_dense(spread.transpose(1, 2), taps, is_causal), slots)


def convolve_stretch(
    value: Tensor, taps: Tensor, mask: Tensor | None, is_causal: bool, state: CausalState | None, group: ranks.Group
) -> Tensor:
    """`convolve` for one stretch of a sequence, with the nearest values of the others on either side."""
    reach, length, own = taps.shape[1], value.shape[2], (value, true_mask(mask, value))
    if state is not None:
        before, after = [] if state.tail is None else [(state.tail, true_mask(None, state.tail))], []
    else:
        ends = [_end(*own, reach, last=last) for last in (False, True)]
        values, masks = (ranks.gather(torch.stack(column), group) for column in zip(*ends))
        rank = torch.distributed.get_rank(group)
        before, after = (
            list(zip(values[:rank, 1], masks[:rank, 1])),
            list(zip(values[rank + 1 :, 0], masks[rank + 1 :, 0])),
        )
        before.append((values[rank, 0, :, :, :0], masks[rank, 0, :, :0]))  # keeps a lone rank in the backward pass
    values, masks = zip(*before, own, *after)  # type: ignore[assignment]
    joined, real, start = torch.cat(list(values), 2), torch.cat(list(masks), 1), sum(x.shape[2] for x, _ in before)
    if state is not None:
        state.tail = _end(joined, real, reach, last=True)[0]
    return convolve(joined, taps, real, None, is_causal)[:, :, start : start + length]


def _end(value: Tensor, mask: Tensor, count: int, *, last: bool) -> tuple[Tensor, Tensor]:
    """The first or last `count` real tokens, filled up with zeros, and their mask."""
    value, mask = F.pad(value, (0, 0, 0, count)), F.pad(mask, (0, count))
    order = real_first(~mask)[:, -count:] if last else real_first(mask)[:, :count]
    mask = mask.gather(1, order)
    return torch.where(mask[:, None, :, None], take_tokens(value, order), 0), mask


def _convolve_dense(value: Tensor, taps: Tensor, is_causal: bool) -> Tensor:
    before = taps.shape[1] - 1 if is_causal else taps.shape[1] // 2
    if value.shape[3] == 1:  # taps for each channel, which leave the products below nothing to sum over
        length, taps = value.shape[2], taps.to(value.dtype)
        padded = F.pad(value[..., 0].mT, (0, 0, before, taps.shape[1] - 1 - before))
        shifted = (padded[:, start : start + length] * tap for start, tap in enumerate(taps.T.contiguous()))
        return functools.reduce(torch.add, shifted).mT[..., None]
    return (_Convolve.apply if can_branch(value) else _depthwise)(value, taps.to(value.dtype), before)


def _depthwise(value: Tensor, taps: Tensor, before: int) -> Tensor:
    # One channel for each head and dimension, channels last: the layout of the projections and of the fast kernels.
    _, heads, length, dim = value.shape
    channels = value.transpose(1, 2).flatten(2).contiguous().transpose(1, 2)[:, :, None]
    reach = max(before, taps.shape[1] - 1 - before)
    out = F.conv2d(channels, taps.repeat_interleave(dim, 0)[:, None, None], padding=(0, reach), groups=heads * dim)
    return out[:, :, 0, reach - before : reach - before + length].unflatten(1, (heads, dim)).mT


class _Convolve(torch.autograd.Function):
    """A CPU's own gradient of a depthwise kernel takes ten times as long as these matrix products."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, taps: Tensor, before: int) -> Tensor:
        ctx.save_for_backward(value, taps)
        ctx.before = before
        return _depthwise(value, taps, before)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        value, taps = ctx.saved_tensors
        count, block, length = taps.shape[1], 64, value.shape[2]
        padded = length + count - 1 + -(length + count - 1) % block
        grads = F.pad(grad.transpose(0, 1), (0, 0, 0, padded - length)).reshape(len(taps), -1, block, grad.shape[3])
        values = F.pad(value.transpose(0, 1), (0, 0, ctx.before, padded - length - ctx.before)).flatten(1, 2)
        windows = F.pad(values, (0, 0, 0, count - 1)).unfold(1, block + count - 1, block)
        pairs = torch.stack([(g @ w).sum(0) for g, w in zip(grads, windows)])  # tap t is the t-th diagonal
        grad_taps = pairs.unfold(2, count, 1).diagonal(dim1=1, dim2=2).sum(-1)
        return _depthwise(grad, taps.flip(1), count - 1 - ctx.before), grad_taps, None
