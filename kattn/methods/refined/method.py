"""Landmarks from clustering the keys, with exact attention wherever a landmark would be wrong."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn import backends
from kattn.approx.kmeans import sample
from kattn.backends import triton as gpu
from kattn.checks import require_integer, require_positive
from kattn.methods.base import Call, Method, Padding
from kattn.methods.exact import FastestExact
from kattn.methods.refined.clusters import cluster_keys, has_structure
from kattn.methods.refined.past import Past
from kattn.methods.refined.routing import Far, Trial, attend_far, dense_heads, probe, scaled_queries
from kattn.ops.attend import Partial
from kattn.ops.masks import select_tokens
from kattn.runtime import eager, widen

_PROBES = 48
_BLOCK, _TRITON_BLOCK = 4608, 2**15  # queries routed at a time; Triton writes out no scores
_CAUSAL_HEADS = 8
# Recalling one distant fact takes a few rare queries, which probes seldom meet; so causal thresholds stay low.
_CAUSAL_CEILING = 0.45
_WORTHWHILE = 3072  # from this many tokens, clustering pays on a CPU in fp32
_HAS_AMX = torch.cpu.get_capabilities().get("amx_bf16")  # then SDPA is far faster in half precision than in fp32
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

    tolerance: float = 0.045
    budget: int | None = None
    fallback: bool = True
    chunk: int = 1024

    name = "refined"
    size = "tolerance"

    def __post_init__(self) -> None:
        self._require(require_positive, "tolerance", 1)
        if self.budget is not None:
            self._require(require_integer, "budget", 0)
        if not isinstance(self.fallback, bool):
            raise ValueError(f"refined: fallback must be true or false, not {self.fallback!r}")
        self._require(require_integer, "chunk", 16)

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

    def approximating(self, device: torch.device) -> "Refined":
        return self if device.type == "cpu" or not self._falls_back else dataclasses.replace(self, fallback=False)

    def _first_approximated(self, query: Tensor, key: Tensor) -> int:
        if not self._falls_back:
            return self.chunk
        # Grouped heads share the cost of clustering.
        position = _worthwhile(query) * (4 if query.shape[1] == key.shape[1] else 3) // 3
        return -(-position // self.chunk) * self.chunk

    @eager
    def compute(self, call: Call) -> Tensor:
        if not self._falls_back and call.padding.keys is call.padding.queries is call.padding.pooled is None:
            # With no decision to share, the heads of different rows can go together.
            query, key, value = (x.flatten(0, 1)[None] for x in (call.query, call.key, call.value))
            out = self._unpadded(dataclasses.replace(call, query=query, key=key, value=value), query)
            return out[0].unflatten(0, call.query.shape[:2])
        rows = [
            self._row(dataclasses.replace(call, query=q, key=k, value=v), b)
            for b, (q, k, v) in enumerate(zip(call.query.split(1), call.key.split(1), call.value.split(1)))
        ]
        return _join(rows, 0)

    def _row(self, call: Call, b: int) -> Tensor:
        """Row `b` without its padding, so that padding cannot move a cluster or a chunk."""
        real, wanted, pooled = (
            None if mask is None or mask[b].all() else mask[b]
            for mask in (call.padding.keys, call.padding.queries, call.padding.pooled)
        )
        chosen = real if call.is_causal else wanted
        dense = call.on(
            select_tokens(call.query, chosen), select_tokens(call.key, real), select_tokens(call.value, real)
        )
        shaping = (
            dense.query
            if call.is_causal or call.padding.pooled is call.padding.queries
            else select_tokens(call.query, pooled)
        )
        if call.is_causal and pooled is not None:
            hidden = ~(pooled if real is None else pooled[real])
            if hidden.any():
                dense = dataclasses.replace(dense, query=dense.query.masked_fill(hidden[:, None], 0))
        if self.runs_exact(shaping, dense.key, is_causal=call.is_causal):
            padding = Padding(*(None if mask is None else mask[None] for mask in (real, wanted)))
            return FastestExact().compute(dataclasses.replace(call, padding=padding))

        out = self._unpadded(dense, shaping)
        if chosen is None:
            return out
        out = out.new_zeros(*call.query.shape[:3], out.shape[-1]).index_copy(2, chosen.nonzero()[:, 0], out)
        return _fill_strays(out, dense, call.query, chosen, wanted) if call.is_causal else out

    def _unpadded(self, call: Call, shaping: Tensor) -> Tensor:
        # A causal row's blocks of heads must not depend on its length, as their heads give up together.
        tokens = 2**16 if call.key.device.type == "cpu" else 2**19
        step = _CAUSAL_HEADS if call.is_causal and self._falls_back else max(tokens // call.key.shape[2], 1)
        group = call.query.shape[1] // call.key.shape[1]
        queries = zip(call.query.split(step * group, 1), shaping.split(step * group, 1))
        outs = []
        for (query, shapers), key, value in zip(queries, call.key.split(step, 1), call.value.split(step, 1)):
            block = dataclasses.replace(call, query=query, key=key, value=value)
            if call.is_causal:
                outs.append(self._causal(block))
            else:
                some = shapers[:, :, sample(shapers.shape[2], 1024, key.device)]
                outs.append(self._bidirectional(block, scaled_queries(some, block)))
        return _join(outs, 1)

    def _far(self, call: Call, query: Tensor, near: Partial | None, far: Far, thresholds: Tensor) -> Tensor:
        return attend_far(call, query, near, far, thresholds, self.budget, self._falls_back)

    def _hopeless(self, trial: Trial) -> bool:
        return self._falls_back and bool((trial.best(self.tolerance)[1] > _WORTHWHILE_COST).all())

    def _bidirectional(self, call: Call, shapers: Tensor) -> Tensor:
        """`shapers` [Hkv, M, D] is a scaled sample of the queries that may shape the clusters."""
        if self._falls_back and not (promising := has_structure(shapers, widen(call.key[0]))).all():
            return _exact_unless(promising, call, lambda part: self._clustered(part, shapers[promising]))
        return self._clustered(call, shapers)

    def _clustered(self, call: Call, shapers: Tensor) -> Tensor:
        key, value, length = dense_heads(call.key), dense_heads(call.value), call.key.shape[2]
        # The square root balances scoring every landmark against refining larger clusters.
        far = Far(key, value, *cluster_keys(shapers, key, value, min(int(2.5 * math.sqrt(length)), length // 16)))
        trial = probe(shapers[:, sample(shapers.shape[1], _PROBES, key.device)], None, far, self.tolerance)
        if self._hopeless(trial):
            return FastestExact().compute(call)
        query, (thresholds, _) = scaled_queries(call.query, call), trial.best(self.tolerance)
        most = _TRITON_BLOCK if gpu.chosen(backends.current(), query, value) else _BLOCK
        blocks = query.tensor_split(-(-query.shape[1] // most), 1)
        out = _join([self._far(call, block, None, far, thresholds) for block in blocks], 1)
        return out.reshape(*call.query.shape[:3], -1).to(call.query.dtype)

    def _causal(self, call: Call) -> Tensor:
        """Every decision looks only at earlier tokens, and is taken at a position that the length does not move."""
        length, chunk = call.key.shape[2], self.chunk
        past = Past(call, chunk)
        start = self._first_approximated(call.query, call.key)
        outs = [_exact_between(call, 0, start)]
        cautious = past.key.new_full((len(past.key),), _CAUSAL_CEILING * self.tolerance)
        trial: Trial | None = None
        while start < length:
            # A stretch that does not pay runs exactly until the position has doubled; then clusters get another try.
            stop = min(2 * start, length)
            pays = not self._falls_back or bool(has_structure(past.queries(start - chunk), past.key[:, :start]).any())
            if pays:
                past.cluster_up_to(stop)
            while pays and start < stop:
                query, far = past.queries(start), past.far(start)
                near = past.attend_near(query, start)
                thresholds = cautious if trial is None else trial.best(self.tolerance)[0].minimum(cautious)
                outs.append(
                    self._far(call, query, near, far, thresholds).reshape(
                        1, call.query.shape[1], -1, far.value.shape[2]
                    )
                )
                start += chunk
                if start < length and (trial is None or start // chunk % 2):
                    rows = sample(query.shape[1], min(12 * query.shape[1] // chunk, _PROBES), query.device, seed=start)
                    trial = probe(query[:, rows], (near[0][:, rows], near[1][:, rows]), far, self.tolerance).after(
                        trial
                    )
                    pays = not self._hopeless(trial)
            if start < stop:
                outs.append(_exact_between(call, start, stop))
                start, trial = stop, None
        return _join([out.to(call.query.dtype) for out in outs], 2)


def _worthwhile(query: Tensor) -> int:
    if query.device.type != "cpu":
        return 2**62  # this method's many small steps are not known to beat a GPU's fused attention
    return _WORTHWHILE * (3 if _HAS_AMX and query.element_size() < 4 else 1)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _exact_unless(chosen: Tensor, call: Call, run: Callable[[Call], Tensor]) -> Tensor:
    """`run` on the `chosen` key heads, and exact attention on the others."""
    if not chosen.any():
        return FastestExact().compute(call)
    of_queries = chosen.repeat_interleave(call.query.shape[1] // len(chosen))
    out = call.query.new_empty(*call.query.shape[:3], call.value.shape[3])
    for compute, keys, queries in ((run, chosen, of_queries), (FastestExact().compute, ~chosen, ~of_queries)):
        part = dataclasses.replace(call, query=call.query[:, queries], key=call.key[:, keys], value=call.value[:, keys])
        out[:, queries] = compute(part)
    return out


def _exact_between(call: Call, start: int, stop: int) -> Tensor:
    query, key, value = call.query[:, :, start:stop], call.key[:, :, :stop], call.value[:, :, :stop]
    return FastestExact().compute(dataclasses.replace(call, query=query, key=key, value=value))


def _fill_strays(out: Tensor, dense: Call, query: Tensor, real: Tensor, wanted: Tensor | None) -> Tensor:
    """Exact outputs for a causal row's wanted queries at padded positions, which belong to no chunk."""
    seen = real.cumsum(0)
    strays = (~real & (seen > 0) & (True if wanted is None else wanted)).nonzero()[:, 0]
    for rows in strays.split(512) if len(strays) else ():
        visible = torch.arange(dense.key.shape[2], device=real.device) < seen[rows, None]
        part = dataclasses.replace(dense, query=query[:, :, rows], is_causal=False)
        part = part.with_extras(attn_mask=None if visible.all() else visible, usage=None)
        out.index_copy_(2, rows, FastestExact().compute(part))
    return out
