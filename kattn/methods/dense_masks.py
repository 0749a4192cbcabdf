"""Recognising padding and causality in SDPA's masks, [B, 1 or H, 1 or Lq, Lk], boolean or additive."""

from typing import NamedTuple

import torch
from torch import Tensor

from kattn.runtime import spans

_HIDDEN = -9000.0  # a bias this low hides a key; many models use -10,000, which bf16 rounds up
_ROWS = 256  # read at a time, so that no second L × L tensor is made


class Reading(NamedTuple):
    key_mask: Tensor | None = None
    is_causal: bool = False
    keys: int | None = None  # how many are seen, where causality starts from the top left
    blind: Tensor | None = None  # [B, Lq]: the queries that see no key, if any do
    is_sound: Tensor | None = None  # in a graph, whether the mask was what it was taken for


def read_mask(mask: Tensor, queries: int) -> Reading | None:
    """None if the mask says anything more."""
    batch, keys = len(mask), mask.shape[3]
    for dim in range(3):
        mask = mask.narrow(dim, 0, 1) if mask.stride(dim) == 0 else mask
    parts, rows = [], mask.shape[2]
    for span in spans(rows, _ROWS):
        allowed, is_sound = _allowed(mask[:, :, span])
        if not is_sound:
            return None
        parts.append((_any(allowed, 1), allowed.sum(2, dtype=torch.int32), _last(allowed)))
    key_mask = torch.stack([part[0] for part in parts]).any(0)
    counts, last = (torch.cat([part[n] for part in parts], 1) for n in (1, 2))
    sees = counts > 0
    blind = None if sees.all() else ~sees.expand(batch, queries)
    reading = Reading(key_mask.expand(batch, keys), blind=blind)
    # A row is a subset of `key_mask`, so it is all of it up to a position if it has as many keys and none later.
    running = key_mask.cumsum(1)
    if ((counts == running[:, -1:]) | ~sees).all():
        return reading
    for past in {0, keys - queries} if keys >= queries else ():
        ends = torch.arange(past, past + queries, device=mask.device)
        if (((counts == running[:, ends]) & (last <= ends)) | ~sees).all():
            return reading._replace(is_causal=True, keys=None if past else queries)
    return None


def read_padding(mask: Tensor) -> Reading:
    """For a graph, which cannot look at the values: a mask of one row is padding."""
    allowed, is_sound = _allowed(mask)
    return Reading(allowed[:, 0], is_sound=None if isinstance(is_sound, bool) else is_sound)


def _allowed(mask: Tensor) -> tuple[Tensor, Tensor | bool]:
    """[B, rows, Lk], and whether that is all that the mask says."""
    first = mask[:, :1]
    is_sound: Tensor | bool = True if mask.shape[1] == 1 else (mask == first).all()
    if mask.dtype == torch.bool:
        return first[:, 0], is_sound
    allowed = first[:, 0] == 0
    return allowed, (allowed | (first[:, 0] <= _HIDDEN)).all() & is_sound


def _any(allowed: Tensor, dim: int) -> Tensor:
    return allowed.view(torch.uint8).amax(dim).bool()  # several times as fast as `any` on a CPU


def _last(allowed: Tensor) -> Tensor:
    return (allowed * torch.arange(allowed.shape[2], dtype=torch.int32, device=allowed.device)).amax(2)
