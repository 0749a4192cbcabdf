"""Packed rows: each document runs as a row of its own."""

import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.methods.base import Call, Padding
from kattn.runtime import eager

_BUCKET_RATIO = 1.25  # documents this close in length share a padded batch


@eager
def by_document(run: Callable[[Call], Tensor], call: Call, segment_ids: Tensor) -> Tensor:
    """Tokens of one row with equal ids form a document. The queries are the last positions."""
    batch, length = segment_ids.shape
    query, query_mask, pooled_mask = call.query, call.padding.queries, call.padding.pooled
    past = length - query.shape[2]
    if past:
        query = F.pad(query, (0, 0, past, 0))
        asked = torch.ones_like(segment_ids[:, past:], dtype=torch.bool) if query_mask is None else query_mask
        query_mask = pooled_mask = F.pad(asked, (past, 0))

    # Bookkeeping on the host: one transfer, not one for each bucket.
    ids, order = segment_ids.cpu().sort(dim=1, stable=True)
    order = (order + length * torch.arange(batch)[:, None]).flatten()
    starts = F.pad(ids.diff() != 0, (1, 0), value=True).flatten().nonzero()[:, 0]
    sizes = starts.diff(append=torch.tensor([batch * length]))
    buckets = (sizes.clamp(min=16).log() / math.log(_BUCKET_RATIO)).long()
    tokens, reals = [], []
    for bucket in buckets.unique():
        start, size = starts[buckets == bucket, None], sizes[buckets == bucket, None]
        offsets = torch.arange(int(size.max()))
        reals.append(offsets < size)
        tokens.append(order[start + torch.minimum(offsets, size - 1)])
    shapes = [part.shape for part in tokens]
    source = torch.cat([part.flatten() for part in tokens])
    real = torch.cat([part.flatten() for part in reals])
    back = torch.empty_like(order).index_put_((source[real],), real.nonzero()[:, 0])
    source, real, back = (x.to(query.device) for x in (source, real, back))

    def split(flat: Tensor) -> list[Tensor]:
        return [part.unflatten(0, shape) for part, shape in zip(flat.split([s.numel() for s in shapes]), shapes)]

    def split_tokens(x: Tensor) -> list[Tensor]:
        return [part.transpose(1, 2) for part in split(x.transpose(1, 2).flatten(0, 1).index_select(0, source))]

    # Masks that were one object stay one, which methods take as a shortcut.
    masks = (call.padding.keys, query_mask, pooled_mask)
    split_masks = {id(mask): split(real if mask is None else real & mask.flatten()[source]) for mask in masks}
    outs = [
        run(call.on(q, k, v, Padding(*masks)))
        for q, k, v, *masks in zip(
            *itertools.chain(map(split_tokens, (query, call.key, call.value)), (split_masks[id(m)] for m in masks))
        )
    ]
    out = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in outs]).index_select(0, back)
    return out.unflatten(0, (batch, length)).transpose(1, 2)[:, :, past:]
