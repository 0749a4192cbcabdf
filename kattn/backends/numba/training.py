"""`cluster`, and attention to an index, with gradients: on the torch backend's tables, packed in fp32 for each call."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kattn.backends.index import CLUSTER, Index, Metric, Routing, Summary
from kattn.backends.numba import clusters, gradients, tables, tree
from kattn.backends.numba.gradients import CHOSEN, UNCHOSEN, Pattern
from kattn.backends.numba.launching import rows
from kattn.backends.torch import clusters as plain
from kattn.runtime import fresh, spans

_ROUTES = 2**24  # words of them that a backward pass holds at a time


class Table(plain.Table):
    kernels, price, unclustered = __name__, 1.2, 0


def cluster(key: Tensor, value: Tensor, metric: Metric) -> tuple[Tensor, Summary]:
    with torch.no_grad():
        order = tree.cluster(key, value, metric)[0].long()
    return order, plain.summarise(key, value, metric, order)


def attend_far(query: Tensor, near_lse: Tensor, far: Index, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    fixed: Any = dataclasses.replace(far, members=far.members.copy(), landmarks=far.landmarks.copy())
    return _Far.apply(query, near_lse, routing, fixed, *fixed.landmarks.pieces, *fixed.members.pieces)


def _tokens(table: Any) -> tuple[Tensor, Tensor, Tensor]:
    pieces = [piece for piece in table.pieces if piece.shape[1]]
    key, value, bias = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)).split(table.sizes, 2)
    return key, value, bias[..., 0]


def _packed(far: Index, *, with_members: bool) -> Any:
    def pack(name: str) -> tables.Table:
        key, value, bias = _tokens(getattr(far, name))
        table = tables.Table(key, value)
        table.append(key, value, bias)
        return table

    found: Any = {name: pack(name) for name in ("landmarks", "gauge", "scouts")}
    return dataclasses.replace(far, members=pack("members") if with_members else found["gauge"].empty(), **found)


class _Far(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, near_lse: Tensor, routing: Routing, far: Any, *pieces: Tensor) -> Any:
        out, index = fresh(*query.shape[:2], far.members.sizes[1]), _packed(far, with_members=True)
        notes = clusters.attend_noted(query, index.members.empty(), index, routing, out, 1.0, None, near_lse)
        lse, counts = notes.unbind(2)
        ctx.save_for_backward(query, near_lse, out, lse, *pieces)
        ctx.routing, ctx.far = routing, far
        return out, lse, counts

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """The routes are worked out again, since all of them together are quadratic in the length."""
        (query, near_lse, out, lse, *_), far, (thresholds, most, places) = ctx.saved_tensors, ctx.far, ctx.routing
        index, words = _packed(far, with_members=False), -(-far.landmarks.length // CLUSTER)
        keys = {UNCHOSEN: _tokens(far.landmarks), CHOSEN: _tokens(far.members)}
        grad_query = fresh(*query.shape).zero_()
        sums: dict[int, Tensor] = {}
        for part in spans(query.shape[1], max(_ROUTES // (words * len(query)), 1)):
            routing = Routing(thresholds[:, part], most, None if places is None else places[part])
            routes = torch.empty(len(query), words, part.stop - part.start, dtype=torch.int32)
            clusters.attend_noted(
                query[:, part], index.members, index, routing, None, 1.0, None, near_lse[:, part], routes
            )
            queries = tuple(x[:, part] for x in (query, out, lse, grad_out, grad_lse))
            for kind, tokens in keys.items():
                found = fresh(*tokens[0].shape[:2], sum(far.members.sizes))
                key, value, bias = found.split(far.members.sizes, 2)
                targets, pattern = (grad_query[:, part], key, value), Pattern(kind, routes=rows(routes))
                bias[..., 0] = gradients.backward(queries, tokens, targets, pattern, 1.0, accumulate=True)
                sums[kind] = found.add_(sums[kind]) if kind in sums else found
        pairs = zip(sums.values(), (far.landmarks, far.members))
        grads = [grad for whole, table in pairs for grad in whole.split([x.shape[1] for x in table.pieces], 1)]
        return grad_query, None, None, None, *grads
