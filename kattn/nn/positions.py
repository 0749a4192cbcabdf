"""The parts of a layer that depend on order. Both count real tokens of one document, so padding moves nothing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.ops.masks import take_tokens
from kattn.ops.runtime import wide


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


def _convolve_dense(value: Tensor, taps: Tensor, is_causal: bool) -> Tensor:
    # One channel for each head and dimension, channels last: the layout of the projections and of the fast kernels.
    _, heads, length, dim = value.shape
    channels = value.transpose(1, 2).flatten(2).contiguous().transpose(1, 2)[:, :, None]
    weight = taps.repeat_interleave(dim, 0)[:, None, None]
    reach = taps.shape[1] - 1 if is_causal else taps.shape[1] // 2
    out = F.conv2d(channels, weight, padding=(0, reach), groups=heads * dim)[:, :, 0, :length]
    return out.unflatten(1, (heads, dim)).mT
