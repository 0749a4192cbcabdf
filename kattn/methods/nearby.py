"""Exact attention to each query's nearest keys.

A key's rank is its place among the real keys of its row. Windows are ranges of ranks, so padding moves nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kattn.methods.base import Call
from kattn.ops.attend import Partial
from kattn.ops.banded import banded
from kattn.ops.masks import real_first, take_tokens, true_mask
from kattn.runtime import SINKS, can_branch

NO_NEAREST = "in cross-attention no key is nearer than another, so there is no window"


class Band(NamedTuple):
    key: Tensor  # in the order of their ranks
    value: Tensor
    start: Tensor  # [B, Lq]: each query's window
    stop: Tensor


def is_ranked(mask: Tensor | None) -> bool:
    """Whether each real token is known to be at its rank: any padding is on the right."""
    return mask is None or (can_branch(mask) and bool((mask[:, 1:] <= mask[:, :-1]).all()))


def by_rank(call: Call) -> tuple[Tensor, Tensor]:
    if call.padding.keys is None or is_ranked(call.padding.keys):
        return call.key, call.value
    order = real_first(call.padding.keys)
    return take_tokens(call.key, order), take_tokens(call.value, order)


def band_of(call: Call, window: int) -> Band:
    """A causal window ends at its query, and the first keys come on top. Any other is centred on it."""
    query, (key, value), real = call.query, by_rank(call), true_mask(call.padding.keys, call.key)
    if call.is_causal:
        stop = real.cumsum(1)[:, -query.shape[2] :]
        start = (stop - window).clamp(min=SINKS)
    else:
        count, places = real.sum(1, keepdim=True), true_mask(call.padding.pooled, query).cumsum(1)
        start = torch.minimum(places - 1 - window // 2, count - window).clamp(min=0)
        stop = torch.minimum(start + window, count)
    return Band(key, value, start, stop)


def attend_band(call: Call, band: Band, window: int) -> Partial:
    return banded(call.query, *band, width=window, first=SINKS if call.is_causal else 0, scale=call.scale)
