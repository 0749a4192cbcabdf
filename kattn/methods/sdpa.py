"""`kattn.scaled_dot_product_attention`: a call of torch's function, put into `kattn.attention`'s terms."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends.numba import SHORT
from kattn.methods import graphs
from kattn.methods.base import Method
from kattn.methods.dense_masks import Reading, read_mask, read_padding
from kattn.methods.functional import attention, autocast_inputs
from kattn.methods.refined import Refined
from kattn.methods.spelling import MethodLike, parse_method
from kattn.runtime import in_graph, is_for_onnx, is_recorded, is_surely, is_transformed

DENSE = "its mask is a bias, or says more than padding and causality"
_REFINED = Refined()


class Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def stock(self) -> Tensor:
        return F.scaled_dot_product_attention(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)


Run = Callable[[Arguments, dict[str, Any]], Tensor]
"""Gets a call in four dimensions, and what its other arguments are as options for `kattn.attention`."""


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    method: MethodLike = _REFINED,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` by `method`. Every other argument means what it means there.

    Padding and causal masks are recognised, boolean or additive. What the method cannot express runs exactly.
    A call with as many queries as keys is taken for self-attention; for a decoder's cross-attention of that shape, use
    `kattn.attention` with `independent_queries`.
    """
    call, method = (
        Arguments(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa),
        parse_method(method),
    )
    return call.stock() if is_left_alone(call, method) else through(call, method)[0]


def is_left_alone(call: Arguments, method: Method) -> bool:
    """Whether torch's own function does what `method` would, as fast."""
    query, key = call.query, call.key
    if query.is_nested or key.is_nested or query.ndim < 2 or key.ndim < 2:
        return True
    if method.is_exact:
        return in_graph() or key.shape[-2] <= SHORT or bool(call.dropout_p)
    if query.ndim != 4 or key.ndim != 4:
        query, key = (x.new_empty(0, 0, x.shape[-2], 0) for x in (query, key))
    return graphs.stays_exact(method, query, key, is_causal=False) and graphs.stays_exact(
        method, query, query, is_causal=True
    )


def through(
    call: Arguments,
    method: Method,
    *,
    is_cross: bool = False,
    projections: Tensor | None = None,
    run: Run | None = None,
) -> tuple[Tensor, str | None]:
    """SDPA's result by `method`, and why it was computed exactly if it was."""
    if obstacle := _obstacle(call):
        return call.stock(), obstacle
    try:
        flat, leading = _flattened(call)
    except RuntimeError:  # torch's own function says what is wrong with the shapes
        return call.stock(), "its shapes do not broadcast"
    out: Tensor | None
    if flat.attn_mask is not None and in_graph() and not _is_read_in_graph(flat.attn_mask):
        out, obstacle = _in_node(flat, method, is_cross, projections), None
    else:
        out, obstacle = _compute(flat, method, is_cross, projections, run)
    if out is None:
        return call.stock(), obstacle
    return _laid_out(out, flat.query).reshape(*leading, *out.shape[2:]), None


def _obstacle(call: Arguments) -> str | None:
    query, key, value, mask = *autocast_inputs(*call[:3]), call.attn_mask
    if min(query.ndim, key.ndim, value.ndim) < 2 or any([x.is_nested for x in (query, key, value)]):
        return "its tensors are nested, or have too few dimensions"
    if not (query.dtype == key.dtype == value.dtype and query.is_floating_point() and query.device == key.device):
        return "its queries, keys and values differ in dtype or device"
    if any([is_surely(x.numel() == 0) for x in (query, key, value)]):
        return "it is empty"
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return "its shapes do not agree"
    if call.enable_gqa and (
        min(query.ndim, key.ndim, value.ndim) < 3 or query.shape[-3] % key.shape[-3] or key.shape[-3] != value.shape[-3]
    ):
        return "its keys and values are not grouped alike"
    if call.scale is not None and not 0 < call.scale < math.inf:
        return "its scale is not positive"
    if mask is None:
        return None
    is_plain = in_graph() or (type(mask) is Tensor and not is_transformed())
    is_valid = mask.dtype in (torch.bool, torch.float32, call.query.dtype, query.dtype) and mask.device == query.device
    return None if is_plain and is_valid and not call.is_causal and not mask.requires_grad else DENSE


def _flattened(call: Arguments) -> tuple[Arguments, tuple[int, ...]]:
    """The same call on [B, H, L, D], and the dimensions that its output has before the last two."""
    tensors, mask = autocast_inputs(*call[:3]), call.attn_mask
    rank = max([x.ndim for x in tensors])
    has_heads = rank > 3 or call.enable_gqa

    def ranked(x: Tensor) -> Tensor:
        x = x[(None,) * (rank - x.ndim)]
        x = x if has_heads else x.unsqueeze(-3)
        return x if x.ndim > 3 else x[None]

    query, key, value = (ranked(x) for x in tensors)
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    groups = torch.broadcast_shapes(key.shape[-3:-2], value.shape[-3:-2])
    heads = query.shape[-3:-2] if call.enable_gqa else torch.broadcast_shapes(query.shape[-3:-2], groups)

    def flat(x: Tensor, count: Any) -> Tensor:
        return x.expand(*batch, *count, -1, -1).flatten(0, -4)

    if mask is not None:
        mask.expand(*(batch if rank > 3 or not has_heads else ()), *(heads if has_heads else ()), *_sizes(query, key))
        mask = ranked(mask)
        mask = flat(mask, mask.shape[-3:-2]).expand(-1, -1, -1, key.shape[-2])
    leading = (*batch, *heads) if rank > 3 else tuple(heads if has_heads else batch)[: rank - 2]
    query, key, value = flat(query, heads), flat(key, groups), flat(value, groups)
    return Arguments(query, key, value, mask, call.dropout_p, call.is_causal, call.scale, True), leading


def _sizes(query: Tensor, key: Tensor) -> tuple[int, int]:
    return query.shape[-2], key.shape[-2]


def _compute(
    call: Arguments, method: Method, is_cross: bool, projections: Tensor | None, run: Run | None = None
) -> tuple[Tensor | None, str | None]:
    """The output, or else why `method` cannot give it."""
    (queries, keys), mask = _sizes(call.query, call.key), call.attn_mask
    if mask is None:
        reading: Reading | None = Reading(is_causal=call.is_causal, keys=queries if call.is_causal else None)
    else:
        reading = read_padding(mask) if in_graph() else read_mask(mask, queries)
    if reading is None:
        return None, DENSE
    is_square = is_surely(queries == keys)
    if reading.is_causal and not is_square and queries > keys:
        return None, "it has more causal queries than keys"
    independent = not reading.is_causal and (is_cross or not is_square)
    if reason := method.refusal(is_causal=reading.is_causal) or method.exact_reason(independent_queries=independent):
        return None, reason
    key_mask, seen = reading.key_mask, call
    if reading.keys is not None and not is_square:  # causality from the top left hides the later keys from every query
        key, value, mask = (
            call.key[:, :, :queries],
            call.value[:, :, :queries],
            None if mask is None else mask[..., :queries],
        )
        seen = call._replace(key=key, value=value, attn_mask=mask)
        key_mask = None if key_mask is None else key_mask[:, :queries]
    options: dict[str, Any] = {
        "key_mask": key_mask,
        "query_mask": None if reading.blind is None else ~reading.blind,
        "is_causal": reading.is_causal,
        "independent_queries": independent,
        "scale": call.scale,
        "dropout_p": call.dropout_p,
    }
    out = run(seen, options) if run else attention(*seen[:3], method, projections=projections, **options)
    if reading.is_sound is not None:
        out = torch.where(reading.is_sound, out, math.nan)
    return out if reading.blind is None else _with_blind_rows(call, out, reading.blind), None


def _with_blind_rows(call: Arguments, out: Tensor, blind: Tensor) -> Tensor:
    """A query with every key masked gets zeros, unless the mask is finite: then it attends to them all."""
    assert call.attn_mask is not None
    if call.attn_mask.dtype == torch.bool:
        return out
    rows = blind.any(0).nonzero()[:, 0]
    mask = call.attn_mask.expand(-1, -1, blind.shape[1], -1)[:, :, rows]
    own = call._replace(query=call.query[:, :, rows], attn_mask=mask).stock()
    return out.index_copy(2, rows, torch.where(blind[:, None, rows, None], own, out[:, :, rows]))


def _laid_out(out: Tensor, query: Tensor) -> Tensor:
    """In the query's order in memory, as SDPA leaves it: models take views of it."""
    if is_recorded():
        tokens_first = query.stride(1) == query.shape[3] if torch.jit.is_tracing() else query.dim_order()[1] == 2
    else:
        tokens_first = query.stride(1) < query.stride(2)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if tokens_first else out.contiguous()


def _is_read_in_graph(mask: Tensor) -> bool:
    is_one_row = is_surely(mask.shape[2] == 1)
    if is_for_onnx():
        return is_one_row
    return is_one_row and mask.dtype == torch.bool and is_surely(mask.shape[1] == 1)


def _in_node(call: Arguments, method: Method, is_cross: bool, projections: Tensor | None) -> Tensor:
    if is_for_onnx():
        raise ValueError(
            f"ONNX cannot tell whether {method} can take a dense mask; pass is_causal, or a mask of the keys alone"
        )
    tensors = {"query": call.query, "key": call.key, "value": call.value, "mask": call.attn_mask}
    return _NODE(method, {**tensors, "projections": projections}, False, call.scale, is_cross, "auto", call.dropout_p)


def _masked(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, projections: Tensor | None = None, **options: Any
) -> Tensor:
    call = Arguments(query, key, value, mask, scale=options["scale"], enable_gqa=True)
    method = parse_method(options["method"])
    out = (
        None if is_left_alone(call, method) else _compute(call, method, options["independent_queries"], projections)[0]
    )
    return call.stock() if out is None else out


_NODE = graphs.Node("masked_attention", _masked)
