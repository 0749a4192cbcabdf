"""Landmarks from clustering the keys, with exact attention wherever a landmark would be wrong."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.kernels.clusters import Clusters, cluster_keys, has_structure
from kattn.kernels.kmeans import sample
from kattn.methods.base import Call, Method
from kattn.methods.exact import Exact
from kattn.methods.routing import Far, Trial, attend_far, probe
from kattn.ops.attend import Partial, attend, merge
from kattn.ops.routed import Table, X
from kattn.ops.runtime import eager, widen

_SINKS = 4  # a causal row's first keys, which trained models attend to from everywhere
_WORTHWHILE = 3072  # from this many tokens, clustering pays on a CPU in fp32
_WORTHWHILE_COST = 0.85  # a head whose routes cost more than this share of exact attention runs exact


@dataclass(frozen=True)
class Refined(Method):
    """Attention accurate enough for a pretrained model, with no training. docs/methods.md has the method.

    Args:
        tolerance: The relative L2 error that each head aims for, checked against exact attention on a few queries.
        budget: The most clustered keys that a query may attend to exactly; landmarks and a causal row's recent keys
            come on top. It overrides `tolerance` and turns `fallback` off, so that the cost is predictable.
        fallback: Run exact attention wherever that is expected to be faster.
        chunk: A causal row is clustered this many keys at a time, and a query sees its own chunk exactly.
    """

    tolerance: float = 0.04
    budget: int | None = None
    fallback: bool = True
    chunk: int = 1024

    name = "refined"

    def __post_init__(self) -> None:
        if isinstance(self.tolerance, bool) or not isinstance(self.tolerance, int | float) or not 0 < self.tolerance <= 1:
            raise ValueError(f"refined: tolerance must be above 0 and at most 1, not {self.tolerance!r}")
        if self.budget is not None:
            self._require_integer("budget", 0)
        if not isinstance(self.fallback, bool):
            raise ValueError(f"refined: fallback must be true or false, not {self.fallback!r}")
        self._require_integer("chunk", 16)

    @property
    def _falls_back(self) -> bool:
        return self.fallback and self.budget is None

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        return "Refined pools queries, which would leak across a decoder's positions" if independent_queries else None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        queries, keys = query.shape[2], key.shape[2]
        if is_causal:  # with a cache, the earlier queries that would shape the clusters are gone
            return queries < keys or keys <= self._first_approximated(query, key)
        if self._falls_back:
            return min(queries * query.shape[1] // key.shape[1], keys) < _worthwhile(query)
        return queries == 0 or keys <= max(64, self.budget or 0)

    def _first_approximated(self, query: Tensor, key: Tensor) -> int:
        if not self._falls_back:
            return self.chunk
        # Grouped heads share the cost of clustering.
        position = _worthwhile(query) * (4 if query.shape[1] == key.shape[1] else 3) // 3
        return -(-position // self.chunk) * self.chunk

    @eager
    def compute(self, call: Call) -> Tensor:
        rows = [
            self._row(dataclasses.replace(call, query=q, key=k, value=v), b)
            for b, (q, k, v) in enumerate(zip(call.query.split(1), call.key.split(1), call.value.split(1)))
        ]
        return _join(rows, 0)

    def _row(self, call: Call, b: int) -> Tensor:
        """Row `b` without its padding, so that padding cannot move a cluster or a chunk."""
        real, wanted, pooled = (
            None if mask is None or mask[b].all() else mask[b] for mask in (call.key_mask, call.query_mask, call.pooled_mask)
        )
        chosen = real if call.is_causal else wanted
        dense = dataclasses.replace(
            call,
            query=_select(call.query, chosen),
            key=_select(call.key, real),
            value=_select(call.value, real),
            key_mask=None,
            query_mask=None,
            pooled_mask=None,
        )
        shaping = dense.query if call.is_causal or wanted is not None else _select(call.query, pooled)
        if call.is_causal and pooled is not None:
            hidden = ~(pooled if real is None else pooled[real])
            if hidden.any():
                dense = dataclasses.replace(dense, query=dense.query.masked_fill(hidden[:, None], 0))
        if self.runs_exact(shaping, dense.key, is_causal=call.is_causal):
            masks = {"key_mask": real, "query_mask": wanted}
            return Exact().compute(
                dataclasses.replace(call, **{name: None if m is None else m[None] for name, m in masks.items()})  # type: ignore[arg-type]
            )

        step = max((2**18 if call.is_causal else X.get('hb', 2**15)) // dense.key.shape[2], 1)
        group = call.query.shape[1] // call.key.shape[1]
        blocks = zip(*(x.split(step * group, 1) for x in (dense.query, shaping)), *(x.split(step, 1) for x in (dense.key, dense.value)))
        parts = []
        for query, shapers, key, value in blocks:
            block = dataclasses.replace(dense, query=query, key=key, value=value)
            parts.append((self._causal(block) if call.is_causal else self._bidirectional(block, shapers)).to(query.dtype))
        out = _join(parts, 1)
        if chosen is None:
            return out
        out = out.new_zeros(*call.query.shape[:3], out.shape[-1]).index_copy(2, chosen.nonzero()[:, 0], out)
        return _fill_strays(out, dense, call.query, chosen, wanted) if call.is_causal else out

    def _far(self, call: Call, query: Tensor, near: Partial | None, far: Far, thresholds: Tensor) -> Tensor:
        return attend_far(query, near, far, thresholds, budget=self.budget, fallback=self._falls_back, usage=call.usage)

    def _bidirectional(self, call: Call, shapers: Tensor) -> Tensor:
        heads, length = call.key.shape[1:3]
        shapers = _scaled(shapers[:, :, sample(shapers.shape[2], 1024, shapers.device)], call)
        key, value = _dense(call.key), _dense(call.value)
        if self._falls_back and not has_structure(shapers, key).any():
            return Exact().compute(call)
        count = min(int(X.get('C', 2.5) * math.sqrt(length)), length // 16)
        far = Far(key, value, *cluster_keys(shapers, key, value, count))
        probes = shapers[:, sample(shapers.shape[1], X.get('P', 48), key.device)]
        thresholds, cost = probe(probes, None, far, self.tolerance).best(self.tolerance)
        if self._falls_back and (cost > _WORTHWHILE_COST).all():
            return Exact().compute(call)
        query = _scaled(call.query, call)
        blocks = query.tensor_split(-(-query.shape[1] // X.get('qb', 9000)), 1)
        out = _join([self._far(call, block, None, far, thresholds) for block in blocks], 1)
        return out.reshape(*call.query.shape[:3], -1)

    def _causal(self, call: Call) -> Tensor:
        """Every decision looks only at earlier tokens, and is taken at a position that the length does not move."""
        length, chunk = call.key.shape[2], self.chunk
        key, value = _dense(call.key), _dense(call.value)
        queries = call.query.split(chunk, 2)
        sinks, overlap = min(_SINKS, chunk // 8), chunk // 8
        clusters: list[Clusters] = []  # [i] covers the keys far from chunk i + 1
        tables: list[Table] = []
        trial: Trial | None = None
        start = self._first_approximated(call.query, call.key)
        outs = [_exact_between(call, 0, start)]
        while start < length:
            stop = min(2 * start, length)
            recent = _scaled(queries[start // chunk - 1], call)
            if self._falls_back and not has_structure(recent, key[:, :start]).any():
                outs.append(_exact_between(call, start, stop))
                start = stop
                continue
            while (len(clusters) + 1) * chunk < stop:
                i = len(clusters)
                span = slice(max(i * chunk - overlap, sinks), (i + 1) * chunk - overlap)
                shapers = _scaled(queries[i][:, :, X.get('from', chunk // 2) :], call)
                more, table = cluster_keys(shapers, key[:, span], value[:, span], math.isqrt(chunk))
                clusters.append(clusters[-1].extended(more) if clusters else more)
                tables.append(table)
            table = Table(*(torch.cat(column, 1) for column in zip(*tables)))
            for i in range(start // chunk, -(-stop // chunk)):
                span = slice(sinks, i * chunk - overlap)
                far = Far(key[:, span], value[:, span], clusters[i - 1], table)
                query = _scaled(queries[i], call)
                near = _attend_near(call, query, key, value, span, i * chunk)
                cautious = key.new_full((len(key),), self.tolerance * min(.5, X.get('cap', .5)))
                thresholds = cautious if trial is None else trial.best(self.tolerance)[0].clamp(max=X.get('cap', .5) * self.tolerance)
                out = self._far(call, query, near, far, thresholds)
                outs.append(out.reshape(*queries[i].shape[:3], -1).to(call.query.dtype))
                if (i + 1) * chunk < length:
                    rows = sample(query.shape[1], min(query.shape[1] // chunk * 12, 48), key.device, seed=i)
                    probed = probe(query[:, rows], (near[0][:, rows], near[1][:, rows]), far, self.tolerance)
                    trial = probed.after(trial)
            start = stop
        return _join(outs, 2)


def _worthwhile(query: Tensor) -> int:
    if query.device.type != "cpu":
        return 2**62  # a GPU's fused exact attention is faster than this method's many small steps
    return _WORTHWHILE * (3 if query.element_size() < 4 else 1)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _select(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x.index_select(2, mask.nonzero()[:, 0])


def _dense(x: Tensor) -> Tensor:
    return widen(x[0]).contiguous()


def _scaled(query: Tensor, call: Call) -> Tensor:
    """[1, H, L, D] to [Hkv, G · L, D], times the scale."""
    return (widen(query) * call.scale).reshape(call.key.shape[1], -1, query.shape[-1]).contiguous()


def _exact_between(call: Call, start: int, stop: int) -> Tensor:
    query, key, value = call.query[:, :, start:stop], call.key[:, :, :stop], call.value[:, :, :stop]
    return Exact().compute(dataclasses.replace(call, query=query, key=key, value=value))


def _attend_near(call: Call, query: Tensor, key: Tensor, value: Tensor, far: slice, start: int) -> Partial:
    """Attention of the chunk at `start` to every key that it sees outside `far`."""
    by_head = query.view(1, call.query.shape[1], -1, query.shape[-1])
    rows = by_head.shape[2]
    own = [x[None, :, start : start + rows] for x in (key, value)]
    before = [torch.cat([x[:, : far.start], x[:, far.stop : start]], 1)[None] for x in (key, value)]
    out, lse = merge(attend(by_head, *own, scale=1.0, is_causal=True), attend(by_head, *before, scale=1.0))
    if call.usage is not None:
        keys = by_head.shape[1] * (rows * before[0].shape[2] + rows * (rows + 1) // 2)
        call.usage.keys += keys
        call.usage.visible_keys += keys
    return out.reshape(*query.shape[:2], -1), lse.reshape(query.shape[:2])


def _fill_strays(out: Tensor, dense: Call, query: Tensor, real: Tensor, wanted: Tensor | None) -> Tensor:
    """Exact outputs for a causal row's wanted queries at padded positions, which belong to no chunk."""
    seen = real.cumsum(0)
    strays = (~real & (seen > 0) & (True if wanted is None else wanted)).nonzero()[:, 0]
    for rows in strays.split(512) if len(strays) else ():
        visible = torch.arange(dense.key.shape[2], device=real.device) < seen[rows, None]
        part = dataclasses.replace(
            dense, query=query[:, :, rows], is_causal=False, attn_mask=None if visible.all() else visible, usage=None
        )
        out.index_copy_(2, rows, Exact().compute(part))
    return out
