"""The stock model's answer to a request, by the cheapest way that gives it."""

import torch
from torch import Tensor

from kattn.conversion.hf.masks import Mask
from kattn.conversion.hf.request import OBSTACLES, Request, Result, as_result
from kattn.ops.window import window_attention
from kattn.runtime import in_graph, is_recorded, spans

SHORT = 512  # up to this many queries, exact attention goes to the model's own function with its dense mask
_CPU_BLOCK, _DEVICE_BLOCK = 256, 2048  # queries to a call of that function, on longer rows


def stock(request: Request) -> Result:
    """The model's own function, called as the model would have."""
    mask = request.mask.dense(request.stock) if isinstance(request.mask, Mask) else request.mask
    return _own_function(request, request.query, request.key, request.value, mask)


def is_short(request: Request) -> bool:
    """Whether there is nothing to gain over the model's own function, or only that can give what is asked."""
    return is_recorded() or request.query.shape[2] <= SHORT or request.needs_weights


def past_obstacle(request: Request) -> Result:
    """For a request that no method can express. Keys outside a window or in the future are still skipped."""
    query, key, mask = request.query, request.key, request.mask
    if request.unusual(key.shape[2]) or mask is None or in_graph() or is_short(request):
        return stock(request)
    before, after = mask.pattern.before, 0 if mask.pattern.is_causal else mask.pattern.after
    if after is None or request.arguments.get("position_bias") is not None:
        return stock(request)
    is_plain = request.obstacle(key.shape[2]) == OBSTACLES["sliding_window"]
    if is_plain and key.shape[2] == query.shape[2] > 2 * (before + after) and int(mask.first_query()) == 0:
        return _windowed(request, before, after)
    return _by_blocks(request, before, after)


def as_stock(request: Request, out: Tensor) -> Tensor:
    """A query that sees no key gets zeros from kattn and from SDPA, but the mean value from an eager function."""
    if request.stock != "eager" or request.mask is None or request.mask.key_mask(request.key.shape[2]) is None:
        return out
    mean = request.value.mean(2, keepdim=True).repeat_interleave(out.shape[1] // request.value.shape[1], 1)
    return torch.where((out == 0).all(-1, keepdim=True), mean.to(out.dtype), out)


def _windowed(request: Request, before: int, after: int) -> Result:
    query, key, mask = request.query, request.key, request.mask
    key_mask, segment_ids = (
        None if x is None else x.to(query.device) for x in (mask.key_mask(key.shape[2]), mask.pattern.segment_ids)
    )
    scale = request.arguments.get("scaling") or query.shape[-1] ** -0.5
    out = window_attention(
        query, key, request.value, before=before, after=after, scale=scale, key_mask=key_mask, segment_ids=segment_ids
    )
    return as_result(as_stock(request, out))


def _by_blocks(request: Request, before: int | None, after: int) -> Result:
    """The model's own function, with its soft cap or sinks, on each block of queries and the keys that it can see."""
    query, key, value, mask = request.query, request.key, request.value, request.mask
    first, outs = int(mask.first_query()), []
    for rows in spans(query.shape[2], _CPU_BLOCK if query.is_cpu else _DEVICE_BLOCK):
        start = 0 if before is None else max(first + rows.start - before, 0)
        seen = slice(start, min(first + rows.stop + after, key.shape[2]))
        part = mask.part(request.stock, rows, seen)
        out = _own_function(request, query[:, :, rows], key[:, :, seen], value[:, :, seen], part)[0]
        if request.stock == "eager" and request.arguments.get("s_aux") is None:
            # Its answer to a query that sees no key depends on all the values, and not on the block's alone.
            out = out.masked_fill((part < 0).all(-1).mT[..., None].to(out.device), 0)
        outs.append(out)
    out = torch.cat(outs, 1)
    return (
        (out, None) if request.arguments.get("s_aux") is not None else as_result(as_stock(request, out.transpose(1, 2)))
    )


def _own_function(request: Request, query: Tensor, key: Tensor, value: Tensor, mask: object) -> Result:
    mask = mask.to(query.device) if isinstance(mask, Tensor) else mask
    return request.function(request.module, query, key, value, mask, **request.arguments)
