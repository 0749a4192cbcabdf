"""A causal window's state: the first keys, and then a ring in which each new key takes the place of the oldest.

`CausalState.ring` is the keys and the values [B, N, slots, width]. A narrow ring holds int16, with widths padded to
whole vectors, and then also each token's two scales [B, N, slots, 2].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn import backends
from kattn.methods.base import Call
from kattn.methods.nearby import by_rank
from kattn.methods.state import REWIND, CausalState
from kattn.ops.masks import take_tokens, true_mask
from kattn.ops.ring import narrowed, step_narrow, widened
from kattn.runtime import SINKS, needs_grad


def _size(window: int) -> int:
    """Of the ring proper. It holds more than the window, for the sake of `crop`."""
    return window + REWIND


def _slots(ranks: Tensor, window: int) -> Tensor:
    return torch.where(ranks < SINKS, ranks, SINKS + (ranks - SINKS) % _size(window))


def _is_narrow(call: Call) -> bool:
    is_plain = call.key.is_cpu and call.key.dtype == torch.float32 and not needs_grad(call.query, call.key, call.value)
    return is_plain and backends.current() in ("auto", "numba")


def _held(state: CausalState, like: Tensor) -> tuple[Tensor, Tensor]:
    key, value = widened(state.ring, state.shape[2:]) if len(state.ring) > 2 else state.ring
    return key.to(like.dtype), value.to(like.dtype)


def can_step(call: Call, state: CausalState, window: int) -> bool:
    """Whether this is one real token, which the ring has a slot for and can take in place."""
    if call.key.shape[2] > 1 or call.padding.keys is not None or not state.ring:
        return False
    held = state.ring[0]
    if held.shape[2] < min(state.length, SINKS + _size(window)):
        return False
    if len(state.ring) > 2:
        return _is_narrow(call)
    is_locked = held.is_inference() and not torch.is_inference_mode_enabled()
    return held.dtype == call.key.dtype and not (is_locked or needs_grad(call.query, call.key, call.value, *state.ring))


def step(call: Call, state: CausalState, window: int) -> Tensor:
    """Add the token, which the state has counted, and attend."""
    query, counts = call.query, state.tokens
    assert counts is not None
    if len(state.ring) > 2:
        return step_narrow(query, call.key, call.value, state.ring, counts, window, _size(window), call.scale)
    keys, values = state.ring
    slot = _slots(counts - 1, window)[:, None, :, None]
    for held, new in ((keys, call.key), (values, call.value)):
        held.scatter_(2, slot.expand_as(new), new)
    ranks = _newest(counts, keys.shape[2], window)
    seen = ((ranks >= 0) & (ranks < counts) & ((ranks < SINKS) | (ranks >= counts - window)))[:, None, None]
    # A key head's queries go as rows of one head, which reads its keys once.
    rows = query.reshape(*keys.shape[:2], -1, query.shape[3])
    return F.scaled_dot_product_attention(rows, keys, values, seen, scale=call.scale).reshape(*query.shape[:3], -1)


def _newest(counts: Tensor, slots: int, window: int) -> Tensor:
    """[B, slots]: the latest rank that each slot has had. For an unused one, it is negative or yet to come."""
    places = torch.arange(slots, device=counts.device)
    ranks = counts - 1 - (counts - 1 - places) % _size(window)
    return torch.where(places < SINKS, places, torch.where(ranks < SINKS, -1, ranks))


def after_held(call: Call, state: CausalState, before: Tensor, window: int) -> Call:
    """The call with the first keys and the window, of rows that had `before` [B, 1] tokens, ahead of its own."""
    if not state.ring:
        return call
    slots = state.ring[0].shape[2]
    places = torch.arange(min(slots, SINKS + window), device=before.device)
    ranks = torch.where(places < SINKS, places, places + (before - len(places)).clamp(min=0))
    real, order = ranks < before, _slots(ranks, window).clamp(max=slots - 1)
    key, value = (
        torch.cat([torch.where(real[:, None, :, None], take_tokens(held, order), 0), new], 2)
        for held, new in zip(_held(state, call.key), (call.key, call.value))
    )
    mask = torch.cat([real, true_mask(call.padding.keys, call.key)], 1)
    return call.on(call.query, key, value, call.padding._replace(keys=mask))


def write(call: Call, state: CausalState, before: Tensor, window: int) -> None:
    """Make a new ring, from the old one and the call's tokens."""
    assert state.tokens is not None
    slots = min(max(2 * state.length, state.ring[0].shape[2] if state.ring else SINKS), SINKS + _size(window))
    ranks = _newest(state.tokens, slots, window)
    is_new = ((ranks >= before) & (ranks < state.tokens))[:, None, :, None]
    order = (ranks - before).clamp(0, call.key.shape[2] - 1)
    olds: Any = [F.pad(x, (0, 0, 0, slots - x.shape[2])) for x in _held(state, call.key)] if state.ring else [0, 0]
    key, value = (torch.where(is_new, take_tokens(new, order), old) for new, old in zip(by_rank(call), olds))
    state.ring = narrowed(key, value) if _is_narrow(call) else (key, value)
