"""Keeping a method's state in transformers' cache, in the place of a layer's keys and values."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from kattn.conversion.hf.held import HELD_CLASSES, Held, hold
from kattn.conversion.hf.request import Request
from kattn.conversion.hf.source import words
from kattn.conversion.layers import Layer
from kattn.methods.state import CausalState
from kattn.models.cache import adopt, expect_update, find_cache, held_state, layer_of
from kattn.runtime import can_branch, needs_grad

_SLOT = "kattn_slot"
_READERS = ("whisper", "mllama_text_model")  # their own code looks at the cached keys


@dataclass
class _Slot:
    """A layer's place in the cache, during one forward pass of that layer."""

    cache: Any
    index: int
    state: CausalState | None  # one that drops keys, from earlier passes
    calls: int = 0
    replaced: Any = None  # the ordinary layer that this pass put a state in the place of

    @property
    def layer(self) -> Any:
        return layer_of(self.cache, self.index)


def can_keep_state(layer: Layer) -> bool:
    """Whether a layer passes extra arguments on to its attention function, and nothing else reads its cache."""
    module = layer.module
    if not layer.is_causal or not isinstance(getattr(module, "layer_idx", None), int):
        return False
    is_read = getattr(module.config, "num_kv_shared_layers", None) or module.config.model_type in _READERS
    return not is_read and "kwargs" in words(module)


def pass_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that lets the attention function see the cache. Training has no use for a state."""
    cache = find_cache([*args, *kwargs.values()])
    if cache is None:
        return None
    index, adapter = module.layer_idx, module.kattn
    layer, hidden = layer_of(cache, index), cast(Any, args[0] if args else kwargs.get("hidden_states"))
    is_plain = type(layer) is DynamicLayer and hidden is not None
    if is_plain and layer.get_seq_length() + hidden.shape[-2] <= adapter.method.plain_length(hidden):
        return None  # most tokens are decoded here, where every microsecond shows
    if not adapter.is_switched_on(module.config) or (not expect_update(cache, index) and module.training):
        return None
    if isinstance(layer, Held):
        layer.is_expected = True
    return args, {**kwargs, _SLOT: _Slot(cache, index, held_state(cache, index))}


def is_watching(request: Request) -> bool:
    """Whether the cache holds a state for this request, or might begin to."""
    return _SLOT in request.arguments


def plain_step(request: Request) -> CausalState | None:
    """The state that drops keys, if this is one more real token for it, with nothing unusual asked for."""
    slot, mask, arguments = request.arguments.get(_SLOT), request.mask, request.arguments
    if slot is None or slot.state is None or slot.calls or arguments.get("dropout"):
        return None
    if not request.query.shape[2] == request.key.shape[2] == 1 or request.obstacle(slot.state.length + 1):
        return None
    if mask is not None and not mask.ends_in_real_tokens():
        return None
    slot.calls += 1
    return slot.state


def resume(request: Request) -> dict[str, Any] | None:
    """If the cache holds a state for this layer, the options for `kattn.attention` that go on from it.

    The request then has only the new keys, while its mask covers all. Every other request comes here first.
    """
    slot = request.arguments.get(_SLOT)
    if slot is None:
        return None
    slot.calls += 1
    if slot.replaced is not None:  # the layer attends twice, and one state cannot serve both calls
        slot.cache.layers[slot.index], slot.replaced = slot.replaced, None
    if slot.state is None:
        return (
            _with_every_key(request, slot)
            if request.module.kattn.method.keeps_keys or isinstance(slot.layer, Held)
            else None
        )
    mask, past = request.mask, slot.state.length
    length = past + request.key.shape[2]
    obstacle = request.obstacle(length)
    if obstacle or (mask is not None and mask.pattern.segment_ids is not None):
        raise ValueError(f"{slot.state.method} cannot go on from its state, as {obstacle or 'documents are packed'}")
    return _options(request, slot.state, None if mask is None else mask.key_mask(length))


def _options(request: Request, state: CausalState, padding: Tensor | None) -> dict[str, Any]:
    return {
        "key_mask": None if padding is None else padding[:, state.length :],
        "is_causal": True,
        "independent_queries": False,
        "scale": request.arguments.get("scaling"),
        "state": state,
    }


def _with_every_key(request: Request, slot: _Slot) -> dict[str, Any] | None:
    """For a method whose state holds every key. The cache can pass between it and the stock model at any call."""
    layer, method = slot.layer, request.module.kattn.method
    if isinstance(layer, Held):
        if layer.pending is None:  # the layer attends twice, or never updated its cache
            layer.release().kattn_is_refused = True
            return None
        if layer.state.method == method and _is_plain(request, layer):
            padding = _padding(request, layer.length)
            if _agrees(padding, layer.state):
                return _taken(request, layer, padding)
        request.key, request.value = layer.keys, layer.values
    if (
        not method.keeps_keys
        or request.key.shape[2] <= method.plain_length(request.query)
        or type(layer) not in HELD_CLASSES
        or layer.keys is not request.key
        or layer.values is not request.value
        or getattr(slot.cache, "offloading", False)
        or hasattr(layer, "kattn_is_refused")
        or not _is_plain(request, layer)
        or (length := int(layer.get_seq_length())) <= method.plain_length(request.query)
    ):
        return None
    padding = _padding(request, length)
    if method.is_exact and request.stock == "eager" and padding is not None and length == request.query.shape[2]:
        return None  # an eager function has an answer of its own for queries that see no key
    request.key, request.value = hold(layer).pending  # type: ignore[misc]
    return _taken(request, layer, padding)


def _is_plain(request: Request, layer: Any) -> bool:
    """Whether this is causal attention of the cache's last tokens, with nothing asked for but the output."""
    query, mask, length = request.query, request.mask, int(layer.get_seq_length())
    if not can_branch(query) or needs_grad(query, request.key, request.value) or torch.jit.is_tracing():
        return False
    if request.module.kattn.observer is not None or request.needs_weights:
        return False
    if request.obstacle(layer.get_max_length() if layer.is_compileable else length):
        return False
    if mask is None:
        return query.shape[2] == 1 or (request.is_causal and query.shape[2] == length)
    return request.is_causal and mask.pattern.segment_ids is None and int(mask.first_query()) + query.shape[2] == length


def _padding(request: Request, length: int) -> Tensor | None:
    padding = None if request.mask is None else request.mask.key_mask(length)
    return None if padding is None or padding.all() else padding.bool()


def _agrees(padding: Tensor | None, state: CausalState) -> bool:
    """Whether the mask hides the same earlier tokens as it did."""
    earlier = None if padding is None else padding[:, : state.length]
    if earlier is None or state.mask is None:
        return all(mask is None or bool(mask.all()) for mask in (earlier, state.mask))
    return earlier.equal(state.mask)


def _taken(request: Request, layer: Held, padding: Tensor | None) -> dict[str, Any]:
    options = _options(request, layer.state, padding)
    layer.take_pending(options["key_mask"])
    return options


def begin(request: Request, options: dict[str, Any]) -> CausalState | None:
    """If the request's keys and values are all that the cache holds, replace them with a state for the call to fill."""
    slot = request.arguments.get(_SLOT)
    if slot is None or slot.calls > 1 or not options["is_causal"] or options["segment_ids"] is not None:
        return None
    layer = slot.layer
    if not request.module.kattn.method.keeps_state or getattr(layer, "values", None) is not request.value:
        return None
    state = adopt(slot.cache, slot.index, request.key)
    if state is not None:
        slot.replaced = layer
    return state
