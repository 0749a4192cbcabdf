"""Bidirectional rows one at a time, without their padding, for methods whose choices the padding would move."""

from collections.abc import Callable

import torch
from torch import Tensor

from kattn.methods.base import Call, Padding
from kattn.methods.exact import Exact
from kattn.ops.masks import real_first, select_tokens
from kattn.runtime import eager


@eager
def by_row(run: Callable[[Call, Tensor], Tensor], call: Call, most_exact: int) -> Tensor:
    """`run` gets a call with no masks, and the queries that may shape its choices. Those come first in the call.

    A row with up to `most_exact` of those, or of keys, is exact.
    """
    if call.padding.keys is None and call.padding.pooled is None:
        return run(call, call.query)
    outs = []
    for b, (query, key, value) in enumerate(zip(call.query.split(1), call.key.split(1), call.value.split(1))):
        real, pooled = (None if mask is None else mask[b] for mask in (call.padding.keys, call.padding.pooled))
        shaping, keys = select_tokens(query, pooled), select_tokens(key, real)
        if min(shaping.shape[2], keys.shape[2]) <= most_exact:
            outs.append(Exact().compute(call.on(query, key, value, Padding(None if real is None else real[None]))))
        elif pooled is None:
            outs.append(run(call.on(query, keys, select_tokens(value, real)), query))
        else:
            order = real_first(pooled[None])[0, : None if call.padding.queries is None else shaping.shape[2]]
            query = shaping if len(order) == shaping.shape[2] else query.index_select(2, order)
            out = run(call.on(query, keys, select_tokens(value, real)), shaping)
            outs.append(out.new_zeros(1, out.shape[1], len(pooled), out.shape[3]).index_copy(2, order, out))
    return torch.cat([out.to(call.query.dtype) for out in outs])
