"""One converted layer, and the attention function that transformers calls for it."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kattn.conversion.hf.layers import OBSTACLES, Layer
from kattn.conversion.hf.masks import Mask, describe_mask
from kattn.methods.base import Method
from kattn.methods.state import CausalState
from kattn.models.cache import adopt, expect_update, find_cache, held_state
from kattn.nn.mechanism import Mechanism
from kattn.ops.window import window_attention

IMPLEMENTATION = "kattn"
_POSITIONS = "kattn_position_ids"
_CACHE = "kattn_cache"
SHORT = 512  # up to this many queries, exact attention goes to the model's own function with its dense mask
_LONGEST_DENSE = 16_384  # beyond this a dense mask takes gigabytes, too much for a baseline's sake


class Adapter(Mechanism):
    """Sits on a transformers attention module as `module.kattn`."""

    def __init__(
        self, layer: Layer, index: int, method: Method, reason: str | None, *, stock: str, separate: bool
    ) -> None:
        # transformers renames module paths in saved files, so the buffer's own name says whose it is.
        super().__init__(method, layer.dim, layer.heads, draw=index, buffer=f"projections_{index}")
        self.path, self.is_cross, self.reason = layer.path, layer.is_cross, reason
        self.stock, self.separate = stock, separate

    def extra_repr(self) -> str:
        return str(self.method) if self.reason is None else f"{self.method}: {self.reason}"

    def run(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, arguments: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        def stock() -> tuple[Tensor, Tensor | None]:
            dense = mask.dense(self.stock) if isinstance(mask, Mask) else mask
            dense = dense.to(query.device) if isinstance(dense, Tensor) else dense
            return self._stock_function(module)(module, query, key, value, dense, **arguments)

        if self.separate and isinstance(mask, Mask) and not self.is_cross:
            mask.separate_documents(
                arguments.get(_POSITIONS, arguments.get("position_ids")), arguments.get("cu_seq_lens_q")
            )
        cache = arguments.pop(_CACHE, None)
        if cache is not None and (state := held_state(cache, module.layer_idx)) is not None:
            return _finish(self._continue(state, query, key, value, mask, arguments))
        if obstacle := _obstacle(mask, key.shape[2], arguments):
            self._note(obstacle)
            timing_stock = self.observer is not None and query.shape[2] <= _LONGEST_DENSE
            if (
                obstacle == OBSTACLES["sliding_window"]
                and not timing_stock
                and _window_pays(mask, query, key, arguments)
            ):
                return _finish(_windowed(query, key, value, mask, arguments))
            return stock()

        keys, options = self._options(module, query, key, mask, arguments)
        k, v = (key, value) if keys == key.shape[2] else (key[:, :, :keys], value[:, :, :keys])
        if self.observer is not None:

            def exact() -> Tensor:
                if query.shape[2] > _LONGEST_DENSE or self.stock == "eager":
                    return self.compute(query, k, v, **options)
                return stock()[0].transpose(1, 2)

            return _finish(self.observer(query, k, v, options, exact))
        if refusal := self.method.refusal(is_causal=options["is_causal"]):
            self._note(refusal)
            return stock()
        if cache is not None and options["is_causal"] and options["segment_ids"] is None and k is key:
            options["state"] = adopt(cache, module.layer_idx, key)
            if options["state"] is not None:
                return _finish(self.compute(query, key, value, **options))
        is_exact = self.method.is_exact
        if is_exact or self.method.runs_exact(query, k, is_causal=options["is_causal"]):
            if query.shape[2] <= SHORT or arguments.get("dropout") or arguments.get("output_attentions"):
                return stock()
            if is_exact:  # as in the stock model, padded positions get an output
                options["query_mask"] = None
        return _finish(self.compute(query, k, v, **options))

    def _continue(
        self, state: CausalState, query: Tensor, key: Tensor, value: Tensor, mask: Any, arguments: dict[str, Any]
    ) -> Tensor:
        """Only the new keys are given, while the mask covers all."""
        length = state.length + key.shape[2]
        obstacle = _obstacle(mask, length, arguments)
        if obstacle or (mask is not None and mask.pattern.segment_ids is not None):
            raise ValueError(f"a Performer cannot go on from its state, as {obstacle or 'documents are packed'}")
        padding = None if mask is None else mask.key_mask(length)
        real = None if padding is None else padding[:, state.length :]
        options: dict[str, Any] = {"key_mask": real, "query_mask": real, "scale": arguments.get("scaling")}
        return self.compute(query, key, value, is_causal=True, state=state, **options)

    def _options(
        self, module: nn.Module, query: Tensor, key: Tensor, mask: Mask | None, arguments: dict[str, Any]
    ) -> tuple[int, dict[str, Any]]:
        """How many of the keys are in use, and the options for `kattn.attention`."""
        queries, keys = query.shape[2], key.shape[2]
        key_mask = segment_ids = None
        if mask is None:
            is_causal = arguments.get("is_causal")
            is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            keys = min(keys, queries) if is_causal and queries > 1 else keys
        else:
            is_causal, segment_ids = mask.pattern.is_causal, mask.pattern.segment_ids
            first = mask.first_query()
            if is_causal and (queries > 1 or not isinstance(first, Tensor)):
                keys = min(keys, int(first) + queries)  # a static cache has unused slots after the queries
            key_mask = mask.key_mask(keys)
            if is_causal and queries == 1 and isinstance(first, Tensor):  # masked, not cut: decoding keeps its shapes
                used = (torch.arange(keys, device=first.device) <= first).expand(len(query), keys)
                key_mask = used if key_mask is None else key_mask & used
        is_self = queries == keys and not self.is_cross
        return keys, {
            "key_mask": key_mask,
            "query_mask": key_mask if is_self else None,
            "segment_ids": segment_ids,
            "is_causal": bool(is_causal),
            "independent_queries": not is_self and not is_causal,
            "scale": arguments.get("scaling"),
        }

    def _stock_function(self, module: nn.Module) -> Any:
        if self.stock == "sdpa":
            return sdpa_attention_forward
        return inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]

    def _note(self, obstacle: str) -> None:
        if not self.method.is_exact:
            warnings.warn(f"{self.method.name} ran exact attention in a converted layer: {obstacle}", stacklevel=1)


def _obstacle(mask: Any, keys: int, arguments: dict[str, Any]) -> str | None:
    """What only the call itself reveals."""
    if mask is not None and not (isinstance(mask, Mask) and mask.pattern.understood):
        return "it was given a dense mask or a custom overlay"
    for name in ("softcap", "s_aux"):
        if arguments.get(name) is not None:
            return OBSTACLES[name]
    bias = arguments.get("position_bias")
    if bias is not None and (bias.grad_fn is not None or bias.any()):
        return OBSTACLES["position_bias"]
    reach = (arguments.get("sliding_window") or keys) - 1 if mask is None else mask.pattern.before
    return OBSTACLES["sliding_window"] if reach is not None and reach < keys - 1 else None


def _window_pays(mask: Mask | None, query: Tensor, key: Tensor, arguments: dict[str, Any]) -> bool:
    if mask is None or arguments.get("dropout") or arguments.get("output_attentions") or query.shape[2] != key.shape[2]:
        return False
    before, after = mask.pattern.before or 0, 0 if mask.pattern.is_causal else mask.pattern.after
    return after is not None and query.shape[2] > max(2 * (before + after), SHORT - 1) and int(mask.first_query()) == 0


def _windowed(query: Tensor, key: Tensor, value: Tensor, mask: Mask, arguments: dict[str, Any]) -> Tensor:
    pattern = mask.pattern
    key_mask, segment_ids = (
        None if x is None else x.to(query.device) for x in (mask.key_mask(key.shape[2]), pattern.segment_ids)
    )
    return window_attention(
        query,
        key,
        value,
        before=pattern.before or 0,
        after=0 if pattern.is_causal else pattern.after or 0,
        scale=arguments.get("scaling") or query.shape[-1] ** -0.5,
        key_mask=key_mask,
        segment_ids=segment_ids,
    )


def _finish(out: Tensor) -> tuple[Tensor, None]:
    return out.transpose(1, 2).contiguous(), None


def pass_positions(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that lets the attention function see `position_ids`, and with them packed documents."""
    return None if kwargs.get("position_ids") is None else (args, {**kwargs, _POSITIONS: kwargs["position_ids"]})


def pass_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that lets the attention function see the cache. Training has no use for a state."""
    cache = find_cache([*args, *kwargs.values()])
    if cache is None or (not expect_update(cache, module.layer_idx) and module.training):
        return None
    return args, {**kwargs, _CACHE: cache}


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    adapter = getattr(module, "kattn", None)
    if adapter is None:
        raise RuntimeError(
            f"this {type(module).__name__} is set to kattn's attention but was not converted; "
            "call kattn.convert on the model, or load it with kattn.from_pretrained"
        )
    return adapter.run(module, query, key, value, attention_mask, arguments)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
