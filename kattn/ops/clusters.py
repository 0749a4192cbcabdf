"""Equal clusters of keys, and attention that sees each either exactly or as a landmark. All for one row."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from kattn import backends
from kattn.backends.index import Index, Metric, Routing, Summary, Table
from kattn.ops.attend import attend, merge
from kattn.ops.banded import banded
from kattn.runtime import needs_grad, widen


def table_type(query: Tensor, key: Tensor, value: Tensor) -> Any:
    """The kind of `Table` for these tokens. The backend that it belongs to then does all the work on it."""
    primitive = "training" if needs_grad(query, key, value) else "clusters"
    return backends.find(primitive, backends.current(), query, key, value).Table


def _kernels(table: Table) -> Any:
    return sys.modules[table.kernels]


def cluster(key: Tensor, value: Tensor, metric: Metric, like: Table) -> tuple[Tensor, Summary]:
    """An order [N, L] in which each run of `CLUSTER` tokens is alike, and the summary of each run.

    Gradients flow with the order held fixed.
    """
    return _kernels(like).cluster(key, value, metric)


def attend_clusters(
    query: Tensor,
    near: Table,
    far: Index | None,
    routing: Routing | None,
    out: Tensor,
    *,
    scale: float,
    stops: Tensor | None = None,
) -> Tensor:
    """Fills `out` [H, Lq, Dv], fp32 or wider, and returns how many clusters each query [H, Lq, D] saw exactly.

    Query i also sees the keys of `near` below stops[i], which never falls. By default the queries are the last tokens
    of `near`, unless it is empty. No query affects another's output.
    """
    if near.rounds:
        return _kernels(near).attend(query, near, far, routing, out, scale, stops)
    query, parts, counts = widen(query)[None], [], out.new_zeros(out.shape[:2])
    if near.length:
        key, value = (x[None] for x in near.read())
        if stops is None:
            parts.append(attend(query, key, value, scale=scale, is_causal=True))
        else:
            limits = torch.zeros_like(stops)[None].to(key.device), stops[None].to(key.device)
            parts.append(banded(query, key, value, *limits, width=near.length, first=0, scale=scale))
    if far is not None and routing is not None:
        thresholds, most, places = routing
        if most >= far.landmarks.length and query.device.type == "cpu" and thresholds.isneginf().all():
            parts.append(attend(query, *(x[None] for x in far.members.read()), scale=scale))
            counts += far.landmarks.length
        else:
            heads, group = len(thresholds), len(out) // len(thresholds)
            lse = parts[0][1].detach() if parts else torch.full_like(counts, -math.inf)
            thresholds = thresholds.expand(heads, out.shape[1]).repeat(1, group)
            places = None if places is None else places.repeat(group)
            rows = (query * scale).reshape(heads, -1, query.shape[3])
            found, lse, counts = _kernels(near).attend_far(
                rows, lse.reshape(heads, -1), far, Routing(thresholds, most, places)
            )
            parts.append((found.view(1, *out.shape), lse.reshape(query.shape[:3])))
    out.copy_((merge(*parts) if len(parts) > 1 else parts[0])[0][0])
    return counts.reshape(out.shape[:2])
