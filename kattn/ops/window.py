"""Exact sliding-window attention that costs only its window."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn import backends
from kattn.ops.banded import banded
from kattn.ops.masks import mask_to_bias


def window_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    before: int,
    after: int,
    scale: float,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
) -> Tensor:
    """Position i attends to real keys from i - before to i + after, within its run of `segment_ids`. Lq == Lk."""
    length = query.shape[2]
    places = torch.arange(length, device=query.device).expand(len(query), length)
    start, stop = (places - before).clamp(min=0), (places + after + 1).clamp(max=length)
    if segment_ids is not None:
        runs = F.pad(segment_ids.diff() != 0, (1, 0)).cumsum(1).expand_as(places).contiguous()
        start = start.maximum(torch.searchsorted(runs, runs))
        stop = stop.minimum(torch.searchsorted(runs, runs, right=True))
    bias = mask_to_bias(key_mask, query.dtype)
    with backends.unless_short(length):
        return banded(query, key, value, start, stop, width=before + after + 1, first=0, scale=scale, bias=bias)[0]
