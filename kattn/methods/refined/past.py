"""A causal row as Refined sees it: chunks of queries, each with near keys and far, clustered ones."""

import math

import torch
from torch import Tensor

from kattn.methods.base import Call
from kattn.methods.refined.clusters import Clusters, cluster_keys
from kattn.methods.refined.routing import Far, dense_heads, scaled_queries
from kattn.ops.attend import Partial, attend, merge
from kattn.ops.routed import Table
from kattn.runtime import SINKS


class Past:
    """Near are a chunk's own keys, an eighth of a chunk before them, and the row's first few.

    The others are clustered a chunk's worth at a time, once, for the queries just before they become far.
    """

    def __init__(self, call: Call, chunk: int) -> None:
        self.call, self.chunk, self.overlap = call, chunk, chunk // 8
        self.sinks = min(SINKS, self.overlap)
        self.key, self.value = dense_heads(call.key), dense_heads(call.value)
        self._queries = call.query.split(chunk, 2)
        self._clusters: list[Clusters] = []  # [i] holds the keys that become far at chunk i + 1
        self._tables: list[Table] = []

    def queries(self, start: int) -> Tensor:
        return scaled_queries(self._queries[start // self.chunk], self.call)

    def cluster_up_to(self, stop: int) -> None:
        """Prepare `far` for every chunk that starts before `stop`."""
        for i in range(len(self._clusters), (stop - 1) // self.chunk):
            span = slice(max(i * self.chunk - self.overlap, self.sinks), (i + 1) * self.chunk - self.overlap)
            shapers = scaled_queries(self._queries[i][:, :, self.chunk // 2 :], self.call)
            more, table = cluster_keys(shapers, self.key[:, span], self.value[:, span], math.isqrt(self.chunk))
            self._clusters.append(more)
            self._tables.append(table)
        self._tables = [Table(*(torch.cat(column, 1) for column in zip(*self._tables)))]
        self._joined = Clusters.joined(self._clusters)  # a copy for each chunk would make saved tensors quadratic

    def far(self, start: int) -> Far:
        span = slice(self.sinks, start - self.overlap)
        parts = self._clusters[: start // self.chunk]
        clusters = self._joined.first(sum(part.sizes.shape[1] for part in parts), parts[-1])
        return Far(self.key[:, span], self.value[:, span], clusters, self._tables[0])

    def attend_near(self, query: Tensor, start: int) -> Partial:
        by_head = query.view(1, self.call.query.shape[1], -1, query.shape[-1])
        rows, tensors = by_head.shape[2], (self.key[None], self.value[None])
        own = [x[:, :, start : start + rows] for x in tensors]
        before = [torch.cat([x[:, :, : self.sinks], x[:, :, start - self.overlap : start]], 2) for x in tensors]
        out, lse = merge(attend(by_head, *own, scale=1.0, is_causal=True), attend(by_head, *before, scale=1.0))
        if (usage := self.call.extras.usage) is not None:
            keys = by_head.shape[1] * (rows * (self.sinks + self.overlap) + rows * (rows + 1) // 2)
            usage.keys += keys
            usage.visible_keys += keys
        return out.reshape(*query.shape[:2], -1), lse.reshape(query.shape[:2])
