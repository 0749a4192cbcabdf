"""`cluster`, and attention to an index, with gradients: on the torch backend's tables, packed in fp32 for each call."""

import itertools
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
    kernels, price, fewest, unclustered = __name__, 1.2, 2048, 0


def cluster(key: Tensor, value: Tensor, metric: Metric) -> tuple[Tensor, Summary]:
    with torch.no_grad():
        order = tree.cluster(key, value, metric)[0].long()
    return order, plain.summarise(key, value, metric, order)


def attend_far(query: Tensor, near_lse: Tensor, far: Index, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    parts: Any = (far.gauge, far.landmarks, far.members)
    layout = (parts[0].sizes, [len(table.pieces) for table in parts], far.risk, far.strange)
    return _Far.apply(query, near_lse, routing, layout, *(piece for table in parts for piece in table.pieces))


def _unpack(layout: Any, pieces: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    """The keys, values and bias of the gauge, the landmarks and the members."""
    edges = itertools.pairwise(itertools.accumulate(layout[1], initial=0))
    groups = ([piece for piece in pieces[start:stop] if piece.shape[1]] for start, stop in edges)
    split = ((group[0] if len(group) == 1 else torch.cat(group, 1)).split(layout[0], 2) for group in groups)
    return [(key, value, bias[..., 0]) for key, value, bias in split]


def _packed(tokens: tuple[Tensor, ...]) -> tables.Table:
    table = tables.Table(tokens[0], tokens[1])
    table.append(*tokens)
    return table


class _Far(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, near_lse: Tensor, routing: Routing, layout: Any, *pieces: Tensor) -> Any:
        gauge, landmarks, members = map(_packed, _unpack(layout, pieces))
        out, index = fresh(*query.shape[:2], layout[0][1]), Index(members, landmarks, layout[2], gauge, layout[3])
        lse, counts = clusters.attend_noted(query, members.empty(), index, routing, out, 1.0, None, near_lse).unbind(2)
        ctx.save_for_backward(query, near_lse, out, lse, *pieces)
        ctx.routing, ctx.layout = routing, layout
        return out, lse, counts

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """The routes are worked out again, since all of them together are quadratic in the length."""
        query, near_lse, out, lse, *pieces = ctx.saved_tensors
        (gauge, landmarks, members), layout = _unpack(ctx.layout, tuple(pieces)), ctx.layout
        marks, (thresholds, most, homes) = _packed(landmarks), ctx.routing
        index, words = Index(marks.empty(), marks, layout[2], _packed(gauge), layout[3]), -(-marks.length // CLUSTER)
        grad_query, sums = fresh(*query.shape).zero_(), {}
        for part in spans(query.shape[1], max(_ROUTES // (words * len(query)), 1)):
            routing = Routing(thresholds[:, part], most, None if homes is None else homes[:, part])
            routes = torch.empty(len(query), words, part.stop - part.start, dtype=torch.int32)
            clusters.attend_noted(
                query[:, part], index.members, index, routing, None, 1.0, None, near_lse[:, part], routes
            )
            queries = tuple(x[:, part] for x in (query, out, lse, grad_out, grad_lse))
            for kind, keys in ((UNCHOSEN, landmarks), (CHOSEN, members)):
                pattern = Pattern(kind, routes=rows(routes))
                _, key, value, bias = gradients.backward(queries, keys, pattern, 1.0, grad_query[:, part])
                found = torch.cat([key, value, bias[..., None]], 2)
                sums[kind] = found.add_(sums[kind]) if kind in sums else found
        lengths, (unused, marked, _) = [piece.shape[1] for piece in pieces], layout[1]
        grads = (
            sums[UNCHOSEN].split(lengths[unused : unused + marked], 1),
            sums[CHOSEN].split(lengths[unused + marked :], 1),
        )
        return grad_query, None, None, None, *[None] * unused, *grads[0], *grads[1]
