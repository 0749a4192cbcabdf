"""Bidirectional rows one at a time, without their padding, for methods whose choices the padding would move."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from kattn.methods.base import Call
from kattn.methods.exact import Exact
from kattn.ops.masks import select_tokens
from kattn.ops.runtime import eager


@eager
def by_row(run: Callable[[Call, Tensor], Tensor], call: Call, most_exact: int) -> Tensor:
    """`run` gets a call with no masks, and the queries that may shape its choices.

    A row with up to `most_exact` of those, or of keys, is exact.
    """
    if call.key_mask is None and call.pooled_mask is None:
        return run(call, call.query)
    outs = []
    for b, (query, key, value) in enumerate(zip(call.query.split(1), call.key.split(1), call.value.split(1))):
        real, pooled = (None if mask is None else mask[b] for mask in (call.key_mask, call.pooled_mask))
        row = dataclasses.replace(call, query=query, key=key, value=value, query_mask=None, pooled_mask=None)
        shaping, keys = select_tokens(query, pooled), select_tokens(key, real)
        if min(shaping.shape[2], keys.shape[2]) <= most_exact:
            outs.append(Exact().compute(dataclasses.replace(row, key_mask=None if real is None else real[None])))
        else:
            outs.append(
                run(dataclasses.replace(row, key=keys, value=select_tokens(value, real), key_mask=None), shaping)
            )
    return torch.cat(outs)
