"""A `CausalState`, in the place of a layer of transformers' cache."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer

from kattn.methods.state import CausalState


class StateLayer(CacheLayerMixin):
    """It only counts tokens. Attention folds them into `state`, since `update` is not told which are padding."""

    is_sliding = False
    supports_early_init = True  # or `Cache.is_initialized` is false, and PaliGemma takes every step for the first

    def __init__(self, state: CausalState, length: int) -> None:
        super().__init__()
        self.state, self.length, self.is_initialized = state, length, True
        self.expected = False  # set before each update by the layer that will fold it in

    @property
    def is_croppable(self) -> bool:
        return self.state.tail is None and (self.state.method is None or self.state.method.rewinds)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pass

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        expected, self.expected = self.expected, False
        if not expected or self.length != self.state.length:
            raise ValueError("this cache holds kattn's state, which only the model that made it can continue")
        self.length += key_states.shape[2]
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0  # as for an ordinary layer, whose mask may be built from these

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove != 0:
            self.state.crop(cropped_length(self.length, int(tokens_to_remove)))
            self.length = self.state.length

    def reset(self) -> None:
        self.state, self.length = CausalState(), 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.state.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.state.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.state.tokens is not None:
            self.state.select(torch.arange(len(self.state.tokens)).repeat_interleave(repeats))

    def offload(self) -> None:
        """The state is small enough to stay where it is."""

    def prefetch(self) -> None:
        """It was never offloaded."""


def cropped_length(length: int, argument: int) -> int:
    """`crop` takes how many tokens to remove as a negative number, and in older versions, how many to keep."""
    return max(length + argument, 0) if argument <= 0 else min(length, argument)


def find_cache(arguments: Iterable[Any]) -> Any:
    """The self-attention cache among a call's arguments, or None. Its name depends on the version of transformers."""
    for x in arguments:
        if isinstance(x, Cache):
            return getattr(x, "self_attention_cache", x)
    return None


def layer_of(cache: Any, index: int) -> Any:
    return cache.layers[index] if index < len(cache.layers) else None


def held_state(cache: Any, index: int) -> CausalState | None:
    layer = layer_of(cache, index)
    return layer.state if type(layer) is StateLayer else None


def expect_update(cache: Any, index: int) -> bool:
    """Announce tokens that will be folded into a layer's state, if it has one."""
    if held_state(cache, index) is None:
        return False
    cache.layers[index].expected = True
    return True


def adopt(cache: Any, index: int, key: Tensor) -> CausalState | None:
    """If `key` is all that an ordinary layer of the cache holds, put in its place a state for the caller to fill."""
    layer = layer_of(cache, index)
    if layer.__class__ is not DynamicLayer or layer.keys is not key:
        return None
    cache.layers[index] = StateLayer(CausalState(), key.shape[2])
    return cache.layers[index].state
