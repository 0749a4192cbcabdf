"""Keeping a method's state in transformers' cache, in the place of a layer's keys and values."""

from dataclasses import dataclass
from typing import Any

from kattn.conversion.hf.request import Request
from kattn.conversion.hf.source import words
from kattn.conversion.layers import Layer
from kattn.methods.state import CausalState
from kattn.models.cache import adopt, expect_update, find_cache, held_state

_SLOT = "kattn_slot"
_READERS = ("whisper", "mllama_text_model")  # their own code looks at the cached keys


@dataclass
class _Slot:
    """A layer's place in the cache, during one forward pass of that layer."""

    cache: Any
    index: int
    state: CausalState | None  # from earlier passes
    calls: int = 0
    replaced: Any = None  # the ordinary layer that this pass put a state in the place of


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
    if cache is None or not module.kattn.is_switched_on(module.config):
        return None
    if not expect_update(cache, module.layer_idx) and module.training:
        return None
    return args, {**kwargs, _SLOT: _Slot(cache, module.layer_idx, held_state(cache, module.layer_idx))}


def resume(request: Request) -> dict[str, Any] | None:
    """If the cache holds a state for this layer, the options for `kattn.attention` that go on from it.

    The request then has only the new keys, while its mask covers all. Every request comes here first.
    """
    slot = request.arguments.get(_SLOT)
    if slot is None:
        return None
    slot.calls += 1
    if slot.replaced is not None:  # the layer attends twice, and one state cannot serve both calls
        slot.cache.layers[slot.index], slot.replaced = slot.replaced, None
    if slot.state is None:
        return None
    mask, past = request.mask, slot.state.length
    length = past + request.key.shape[2]
    obstacle = request.obstacle(length)
    if obstacle or (mask is not None and mask.pattern.segment_ids is not None):
        raise ValueError(f"a Performer cannot go on from its state, as {obstacle or 'documents are packed'}")
    padding = None if mask is None else mask.key_mask(length)
    return {
        "key_mask": None if padding is None else padding[:, past:],
        "is_causal": True,
        "independent_queries": False,
        "scale": request.arguments.get("scaling"),
        "state": slot.state,
    }


def begin(request: Request, options: dict[str, Any]) -> CausalState | None:
    """If the request's keys and values are all that the cache holds, replace them with a state for the call to fill."""
    slot = request.arguments.get(_SLOT)
    if slot is None or slot.calls > 1 or not options["is_causal"] or options["segment_ids"] is not None:
        return None
    layer = slot.cache.layers[slot.index] if slot.index < len(slot.cache.layers) else None
    if getattr(layer, "values", None) is not request.value:
        return None
    state = adopt(slot.cache, slot.index, request.key)
    if state is not None:
        slot.replaced = layer
        # Or `Cache.is_initialized` would be false, and PaliGemma would take every step for the first.
        slot.cache.layers[slot.index].supports_early_init = True
    return state
