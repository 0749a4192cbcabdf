"""`attend_tiles` by gathering the listed tiles. It needs no compiler, and is for checking: it is not fast."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from kattn.backends.tiles import TILE, Lists, Pattern, listed
from kattn.runtime import recomputed, spans, tile_elements, widen


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, pattern: Pattern, scale: float
) -> tuple[Tensor, Tensor]:
    masked = listed(pattern.masked)
    whole, device = listed(torch.zeros_like(pattern.masked) if pattern.whole is None else pattern.whole), query.device
    bias = widen(torch.zeros_like(key[..., 0])) if bias is None else bias

    def run(head: int, tiles: slice, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Any:
        some, others = _columns(masked, head, tiles, 1), _columns(whole, head, tiles, 0)
        columns, is_listed = (torch.cat(pair, 1) for pair in zip(some, others))
        keys, values = (widen(x.index_select(0, columns.flatten())).unflatten(0, columns.shape) for x in (key, value))
        offsets = bias[columns].masked_fill(~is_listed, -math.inf)[:, None]
        logits = torch.baddbmm(offsets, widen(query).unflatten(0, (-1, TILE)), keys.mT, alpha=scale)
        rows = torch.arange(tiles.start * TILE, tiles.stop * TILE, device=device).view(-1, TILE, 1)
        is_seen = pattern.sees(head, rows, some[0][:, None], *pattern.tables)
        logits[..., : is_seen.shape[2]].masked_fill_(~is_seen, -math.inf)
        peak = logits.detach().amax(2, keepdim=True)
        weights = (logits - peak.nan_to_num(neginf=0)).exp()
        total = weights.sum(2, keepdim=True).masked_fill(peak == -math.inf, 1)
        return (weights @ values / total).to(query.dtype).flatten(0, 1), (peak + total.log()).flatten()

    longest, parts = int((masked.counts + whole.counts).max()), []
    step = max(tile_elements(device) // (TILE * TILE * max(longest, 1)), 1)
    for head, (own, *others) in enumerate(zip(query, key, value, bias)):
        for tiles, block in zip(spans(len(own) // TILE, step), own.split(step * TILE)):
            parts.append(recomputed(functools.partial(run, head, tiles), block, *others))
    out, lse = (torch.cat(column).unflatten(0, query.shape[:2]) for column in zip(*parts))
    return out, lse


def _columns(lists: Lists, head: int, tiles: slice, least: int) -> tuple[Tensor, Tensor]:
    """The keys of each tile's list, filled up to the longest; and which of them are listed."""
    counts = lists.counts[head, tiles, None]
    slots = torch.arange(max(int(counts.max()), least) * TILE, device=counts.device)
    return lists.indices[head, tiles][:, slots // TILE] * TILE + slots % TILE, slots < counts * TILE
