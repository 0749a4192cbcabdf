"""`kattn.attention`: checks the arguments, deals with padding and precision, and runs a method."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn import backends
from kattn.methods import graphs
from kattn.methods.base import Call, Extras, Method, Padding, Usage
from kattn.methods.documents import by_document
from kattn.methods.exact import Exact
from kattn.methods.spelling import MethodLike, parse_method
from kattn.methods.state import CausalState
from kattn.methods.transforms import as_one_step
from kattn.ops.masks import checked_mask, scrub, true_mask, zero_padding
from kattn.ops.ranks import Group
from kattn.runtime import can_branch, in_graph, is_transformed


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    method: MethodLike,
    *,
    key_mask: Tensor | None = None,
    query_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    backend: str = "auto",
    independent_queries: bool | None = None,
    projections: Tensor | None = None,
    state: CausalState | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    usage: Usage | None = None,
    group: Group = None,
) -> Tensor:
    """Softmax attention by `method`, with tensors laid out as for `scaled_dot_product_attention`.

    Args:
        query: [B, H, Lq, D].
        key: [B, Hkv, Lk, D], with H a multiple of Hkv.
        value: [B, Hkv, Lk, Dv].
        method: A method, or its spelling.
        key_mask: [B, Lk], true or 1 for a real token. A query with no real key gives zeros.
        query_mask: [B, Lq]. Queries outside it are never read and give zeros. Without it, when Lq == Lk, queries
            outside `key_mask` shape no landmark or statistic but still get an output.
        segment_ids: [B, Lk] integers. Tokens of a row attend only to those with the same id.
        is_causal: The queries are the last Lq positions and see no later key.
        scale: Multiplies the logits; 1 / √D by default.
        backend: As `kattn.backend`, for this call alone.
        independent_queries: No query may affect another's output, as in a decoder's cross-attention. Methods that
            pool queries then run exact attention. By default it holds when Lq != Lk and the call is not causal.
        projections: In place of what the method draws from its seed, in the shape of its `draw`.
        state: The earlier tokens of causal attention; this call's keys are added to it.
        attn_mask: A dense mask or bias, as in SDPA. Exact only.
        dropout_p: Dropout on the attention weights. An approximation drops the same keys for all of a head's queries.
        usage: Receives counts of how Refined did its work.
        group: A process group whose ranks each hold a stretch of the same sequences, in order.

    Returns:
        [B, H, Lq, Dv] in the query's dtype, or in autocast's.
    """
    method = parse_method(method)
    if is_transformed() and not (method.is_exact and (dropout_p or attn_mask is not None)):
        if state is not None or group is not None or dropout_p:
            raise ValueError("under torch.func, an approximation takes no state, group or dropout_p")
        fixed = {"is_causal": is_causal, "scale": scale, "backend": backend, "independent_queries": independent_queries}
        named = {"key_mask": key_mask, "query_mask": query_mask, "segment_ids": segment_ids, "projections": projections}
        run = functools.partial(attention, method=method, attn_mask=attn_mask, usage=usage, **fixed)  # type: ignore[arg-type]
        return as_one_step(lambda *x: run(*x[:3], **dict(zip(named, x[3:]))), query, key, value, *named.values())
    device = query.device.type
    autocast = torch.is_autocast_enabled(device)
    query, key, value = autocast_inputs(query, key, value)
    _check_tensors(query, key, value)
    if in_graph() and state is None and group is None and usage is None and attn_mask is None:
        runs = Exact() if method.exact_reason(independent_queries=bool(independent_queries)) else method
        facts = {"is_causal": is_causal, "is_packed": segment_ids is not None, "masked": key_mask is not None}
        if not method.refusal(is_causal=is_causal) and graphs.needs_node(runs, query, key, **facts):
            tensors = {"query": query, "key": key, "value": value, "key_mask": key_mask, "query_mask": query_mask}
            tensors |= {"segment_ids": segment_ids, "projections": projections}
            return _NODE(method, tensors, is_causal, scale, independent_queries, backend, dropout_p)
    same_masks = query_mask is key_mask
    key_mask = checked_mask("key_mask", key_mask, key)
    query_mask = (
        key_mask if same_masks and query.shape[2] == key.shape[2] else checked_mask("query_mask", query_mask, query)
    )
    pooled_mask = key_mask if query_mask is None and query.shape[2] == key.shape[2] else query_mask
    call = Call(
        query,
        key,
        value,
        query.shape[-1] ** -0.5 if scale is None else scale,
        is_causal,
        Padding(_drop_if_full(key_mask), _drop_if_full(query_mask), _drop_if_full(pooled_mask)),
        Extras(projections, state, attn_mask, dropout_p, usage, group),
    )
    if independent_queries is None:
        independent_queries = not is_causal and query.shape[2] != key.shape[2]
    _check_options(method, call, segment_ids, independent_queries)
    if method.exact_reason(independent_queries=independent_queries):
        method = Exact()
    if group is not None and query.shape[2] == 0:  # the other ranks are waiting for this one
        query, key, value = (F.pad(x, (0, 0, 0, 1)) for x in (query, key, value))
        hidden = ~true_mask(None, key)
        options: Any = {"is_causal": is_causal, "scale": scale, "projections": projections, "group": group}
        return attention(query, key, value, method, key_mask=hidden, query_mask=hidden, **options)[:, :, :0]
    if 0 in (*query.shape, *value.shape):
        return query[..., :1] * 0 + (key.sum() + value.sum()).expand(value.shape[-1]) * 0  # keeps the graph whole
    with (
        torch.autocast(device, enabled=False) if autocast else contextlib.nullcontext(),
        contextlib.nullcontext() if backend == "auto" else backends.backend(backend),
    ):
        if segment_ids is not None:
            return by_document(lambda document: _run(method, document), call, segment_ids)
        return _run(method, call)


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device) or tensors[0].dtype == torch.float64:
        return tensors
    return tuple([x.to(torch.get_autocast_dtype(device)) for x in tensors])


def _from_node(segment_ids: Tensor | None = None, **arguments: Any) -> Tensor:
    """A graph cannot tell whether a row is packed, so transformers and the adapters say that each one is."""
    is_packed = segment_ids is not None and bool((segment_ids != segment_ids[:, :1]).any())
    return attention(**arguments, segment_ids=segment_ids if is_packed else None)


_NODE = graphs.Node("attention", _from_node)


def _run(method: Method, call: Call) -> Tensor:
    is_whole = call.extras.state is None and call.extras.group is None
    if is_whole and graphs.stays_exact(method, call.query, call.key, is_causal=call.is_causal):
        method = Exact()
    scrubbed = dataclasses.replace(
        call,
        query=scrub(call.query, call.padding.pooled, keep_harmless=call.padding.queries is not call.padding.pooled),
        key=scrub(call.key, call.padding.keys),
        value=scrub(call.value, call.padding.keys),
    )
    if call.extras.dropout_p and not (method.is_exact and is_whole):
        value = graphs.dropped(scrubbed.value, call.extras.dropout_p)
        scrubbed = dataclasses.replace(scrubbed, value=value).with_extras(dropout_p=0.0)
    out = _shielded(method, scrubbed) if method.pools_queries else method.compute(scrubbed)
    return zero_padding(out.to(call.query.dtype), call.padding.queries)


def _shielded(method: Method, call: Call) -> Tensor:
    """A query that is not finite spoils its own output, as in SDPA, and no other."""
    query = call.query.detach()
    if can_branch(query) and query.sum().isfinite():
        return method.compute(call)
    is_bad = (query * 0).sum(3, keepdim=True).isnan()
    out = method.compute(dataclasses.replace(call, query=torch.where(is_bad, 0, call.query)))
    return torch.where(is_bad, math.nan, out)


def _drop_if_full(mask: Tensor | None) -> Tensor | None:
    return None if mask is None or (can_branch(mask) and mask.all()) else mask


def _check_tensors(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.ndim == key.ndim == value.ndim == 4:
        problem = "query, key and value must be [batch, heads, length, width]"
    elif key.shape[:3] != value.shape[:3]:
        problem = "key and value must agree in batch, heads and length"
    elif query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3] or key.shape[3] == 0:
        problem = "query and key must agree in batch and in a width of at least 1"
    elif key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        problem = "the query's heads must be a multiple of the key's"
    elif not (query.dtype == key.dtype == value.dtype and query.is_floating_point()):
        problem = "query, key and value must share one floating-point dtype"
    elif not query.device == key.device == value.device:
        problem = "query, key and value must be on one device"
    else:
        return
    raise ValueError(
        f"{problem}; got " + ", ".join(f"{list(x.shape)} {x.dtype} {x.device}" for x in (query, key, value))
    )


def _check_options(method: Method, call: Call, segment_ids: Tensor | None, independent_queries: bool) -> None:
    queries, keys = call.query.shape[2], call.key.shape[2]
    if refusal := method.refusal(is_causal=call.is_causal):
        raise ValueError(refusal)
    if not 0 < call.scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {call.scale}")
    if not 0 <= call.extras.dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {call.extras.dropout_p}")
    if call.is_causal and queries > keys:
        raise ValueError(f"under is_causal the queries are the last positions, but {queries} exceed the {keys} keys")
    if call.extras.attn_mask is not None and not method.is_exact:
        raise ValueError(
            f"{type(method).__name__} never forms the attention weights, so it takes no attn_mask; "
            "use key_mask, segment_ids and is_causal, or Exact"
        )
    if call.extras.projections is not None and not method.takes_projections:
        raise ValueError(f"only Performer and learned landmarks take projections, not {method}")
    if call.extras.group is not None:
        if not method.splits:
            raise ValueError(f"{method} cannot run on a split sequence; Performer() and Nystrom() can")
        if queries != keys or independent_queries or call.extras.state is not None or segment_ids is not None:
            raise ValueError("a split sequence needs self-attention, with no state and no segment_ids")
    if (state := call.extras.state) is not None:
        if (
            not (method.keeps_state or method.keeps_keys)
            or not call.is_causal
            or segment_ids is not None
            or call.extras.attn_mask is not None
        ):
            raise ValueError(
                "a state needs Exact, Performer, Refined or Window, is_causal=True, and no segment_ids or attn_mask"
            )
        if state.method not in (None, method):
            raise ValueError(f"state was started with {state.method}, and cannot go on with {method}")
        state.method = method
    if segment_ids is not None:
        if segment_ids.shape != (call.key.shape[0], keys) or segment_ids.is_floating_point():
            raise ValueError(f"segment_ids must be integers of shape {[call.key.shape[0], keys]}")
        if (queries != keys and not call.is_causal) or call.extras.attn_mask is not None:
            raise ValueError("segment_ids need self-attention (is_causal, or as many queries as keys) and no attn_mask")
