"""Attention through a positive feature map, beside an exact window if there is one, under one normaliser."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.methods.base import Call
from kattn.methods.history import after_held
from kattn.methods.nearby import attend_band, band_of, is_ranked
from kattn.methods.performer.features import Exponential, FeatureMap
from kattn.methods.state import CausalState
from kattn.ops import ranks
from kattn.ops.attend import Partial, attend, merge
from kattn.ops.beyond import Sweep, band_and_beyond
from kattn.ops.masks import mask_to_bias, masked_mean, real_first, take_tokens, true_mask
from kattn.runtime import SINKS, can_branch, in_slabs


def bidirectional(call: Call, features: FeatureMap | None, window: int, *, by_head: bool) -> Tensor:
    """`by_head` says that the features are the same for every head, so that heads may be taken a few at a time."""

    def centred(key: Tensor, mask: Tensor | None) -> Tensor:
        return key - masked_mean(key, mask, call.extras.group).to(key.dtype)

    if window:
        return _around(dataclasses.replace(call, key=centred(call.key, call.padding.keys)), features, window)
    assert features is not None

    def summarise(key: Tensor, value: Tensor, masks: Tensor | None = None) -> Partial:
        mask = None if masks is None else masks[:, 0]
        return features.summarise(centred(key, mask), value, mask)

    tensors = [call.key, call.value]
    tensors += [] if call.padding.keys is None else [call.padding.keys[:, None].expand(call.key.shape[:3])]
    means, weights = in_slabs(summarise, *tensors) if by_head and call.extras.group is None else summarise(*tensors)
    return features.read(call.query, ranks.merged((means, weights), call.extras.group))[0]


def _around(call: Call, features: FeatureMap | None, window: int) -> Tensor:
    query, count = call.query, true_mask(call.padding.keys, call.key).sum(1, keepdim=True)
    key, value, start, stop = band = band_of(call, window)
    if (projections := _aligned_projections(call, features, window)) is not None:
        slots, behind, ahead = torch.arange(key.shape[2], device=key.device), window // 2 + 1, window - window // 2
        sweeps = [
            Sweep(slice(behind, None), slice(-behind), slots < count - window, False),
            Sweep(slice(-ahead), slice(ahead, None), (slots >= window) & (slots < count), True),
        ]
        return band_and_beyond(query, key, value, projections, (start, stop, window, 0), sweeps, scale=call.scale)
    near = attend_band(call, band, window)
    if features is None:
        return near[0]
    before = _below(features, query, key, value, start, None)
    # The keys after the window are those before it in the mirrored row.
    slots = torch.arange(key.shape[2], device=key.device)
    edge, unreached = (count - stop).flip(1), None
    if call.padding.pooled is not call.padding.keys or query.shape[2] != key.shape[2]:
        unreached = features.summarise(key, value, (slots >= stop[:, -1:]) & (slots < count))
    out, lse = _below(features, query.flip(2), key, value, edge, unreached, count)
    return merge(near, before, (out.flip(2), lse.flip(2)))[0]


def _aligned_projections(call: Call, features: FeatureMap | None, reach: int) -> Tensor | None:
    """FAVOR+'s projections, if keys leave the window in step with the queries, so that slices pair them."""
    if not isinstance(features, Exponential) or features.projections.requires_grad or not can_branch(call.key):
        return None
    keys, pooled = true_mask(call.padding.keys, call.key), true_mask(call.padding.pooled, call.query)
    is_aligned = call.key.shape[2] > reach and keys.equal(pooled) and is_ranked(call.padding.keys)
    return features.projections if is_aligned and call.key.dtype == features.projections.dtype else None


def _below(
    features: FeatureMap,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge: Tensor,
    past: Partial | None,
    mirror: Tensor | None = None,
) -> Partial:
    """Query i sees `past`, and the ranks from edge[:, 0] up to edge[:, i]. The edge rises by 0 or 1 a query.

    With `mirror` [B, 1], the number of real keys, ranks count from the last of them.
    """
    latest = (edge - 1 if mirror is None else mirror - edge).clamp(0, key.shape[2] - 1)
    enters = F.pad(edge.diff() > 0, (1, 0))
    result = features.scan(query, take_tokens(key, latest), take_tokens(value, latest), enters, past)
    return features.rescaled(query, result)


def causal(call: Call, features: FeatureMap | None, window: int) -> Tensor:
    state = CausalState() if call.extras.state is None else call.extras.state
    if call.extras.state is not None:
        state.count(call.key, call.padding.keys)
        call = after_held(call, state)
    if call.query.shape[2] == 1 and call.extras.group is None:
        _advance(state, call, features, window)
        return _read(state, call, features)
    if window:
        out = _behind(call, features, window, state.summary)
    else:
        assert features is not None
        out = _scan(call, features, state.summary)
    if call.extras.state is not None:
        _advance(state, call, features, window)
    return out


def _scan(call: Call, features: FeatureMap, summary: Partial | None) -> Tensor:
    key, value, mask = call.key, call.value, call.padding.keys
    if call.extras.group is not None:
        summary = ranks.merged(features.summarise(key, value, mask), call.extras.group, earlier=True)
    if past := key.shape[2] - call.query.shape[2]:
        more = features.summarise(key[:, :, :past], value[:, :, :past], None if mask is None else mask[:, :past])
        summary = more if summary is None else merge(summary, more)
        key, value, mask = key[:, :, past:], value[:, :, past:], None if mask is None else mask[:, past:]
    return features.scan(call.query, key, value, mask, summary)[0]


def _behind(call: Call, features: FeatureMap | None, window: int, summary: Partial | None) -> Tensor:
    query, band = call.query, band_of(call, window)
    key, value, start, stop = band
    if summary is None and (projections := _aligned_projections(call, features, window + SINKS)) is not None:
        is_far = torch.arange(key.shape[2], device=key.device) < start[:, -1:]
        sweep = Sweep(slice(window + SINKS, None), slice(SINKS, -window), is_far, False)
        return band_and_beyond(query, key, value, projections, (start, stop, window, SINKS), [sweep], scale=call.scale)
    near = attend_band(call, band, window)
    if features is None:
        return near[0]
    if key.shape[2] > query.shape[2]:
        slots = torch.arange(key.shape[2], device=key.device)
        more = features.summarise(key, value, (slots >= SINKS) & (slots < start[:, :1]))
        summary = more if summary is None else merge(summary, more)
    return merge(near, _below(features, query, key, value, start, summary))[0]


def _advance(state: CausalState, call: Call, features: FeatureMap | None, window: int) -> None:
    """Hold the first keys and the window, and fold the others into the summary."""
    key, value, leaving = call.key, call.value, call.padding.keys
    if window and leaving is None:
        edge = max(key.shape[2] - window, SINKS)
        state.keys, state.values = (torch.cat([x[:, :, :SINKS], x[:, :, edge:]], 2) for x in (key, value))
        key, value = key[:, :, SINKS:edge], value[:, :, SINKS:edge]
    elif window and leaving is not None:
        places = leaving.cumsum(1)
        held = leaving & ((places <= SINKS) | (places > places[:, -1:] - window))
        order = real_first(~held)[:, -(SINKS + window) :]
        state.keys, state.values, mask = take_tokens(key, order), take_tokens(value, order), held.gather(1, order)
        state.mask, leaving = None if can_branch(mask) and mask.all() else mask, leaving & ~held
    if features is not None and key.shape[2]:
        state.absorb(features.summarise(key, value, leaving))


def _read(state: CausalState, call: Call, features: FeatureMap | None) -> Tensor:
    query = call.query
    far = None if features is None or state.summary is None else features.read(query, state.summary)
    if state.keys is None or state.values is None:
        assert far is not None
        return far[0]
    # A key head's queries go as rows of one head, which reads its keys once.
    rows = query.reshape(*state.keys.shape[:2], -1, query.shape[3])
    bias = mask_to_bias(state.mask, query.dtype)
    out, lse = attend(rows, state.keys, state.values, bias, scale=call.scale)
    near = out.reshape(*query.shape[:3], -1), lse.reshape(query.shape[:3])
    return near[0] if features is None or far is None else merge(near, features.rescaled(query, far))[0]
