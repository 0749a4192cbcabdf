"""One call of transformers' attention function, and what it means in `kattn.attention`'s terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kattn.conversion.hf.masks import Mask
from kattn.runtime import is_surely

OBSTACLES = {
    "softcap": "it soft-caps its logits",
    "s_aux": "it has learned attention sinks",
    "position_bias": "it adds a dense position bias",
    "sliding_window": "it has a sliding window",
}
"""By the argument of transformers' attention functions that carries each."""

UNDERSTOOD = frozenset({
    *OBSTACLES, "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "output_attentions",
    "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "deterministic",
})  # fmt: skip
POSITIONS = "kattn_position_ids"

Result = tuple[Tensor, Tensor | None]
"""The output [B, Lq, H, Dv], and the weights if they were formed."""


@dataclass
class Request:
    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any  # a `Mask`, None, or whatever the model or its caller built instead
    arguments: dict[str, Any]
    stock: str  # the implementation that it would have gone to: "sdpa" or "eager"
    is_cross: bool

    @property
    def function(self) -> Callable[..., Result]:
        """The model's own attention function."""
        own = self.module.kattn.eager_function if self.stock == "eager" else None
        return own or ALL_ATTENTION_FUNCTIONS["sdpa"]

    @property
    def needs_weights(self) -> bool:
        asked = self.arguments.get("output_attentions", getattr(self.module.config, "output_attentions", False))
        return bool(asked or self.arguments.get("dropout"))

    def separate_documents(self) -> None:
        if isinstance(self.mask, Mask) and not self.is_cross:
            positions = self.arguments.get(POSITIONS, self.arguments.get("position_ids"))
            self.mask.separate_documents(positions, self.arguments.get("cu_seq_lens_q"))

    def resolve_causality(self) -> None:
        """SDPA gets no mask where a flag would do, and then goes by the layer's flag, even against the mask."""
        mask = self.mask
        if self.stock != "sdpa" or not isinstance(mask, Mask) or mask.pattern.is_causal == self._says_causal:
            return
        if mask.pattern.is_causal and getattr(self.module, "is_causal", False):
            self.arguments["is_causal"] = True  # it only said otherwise because it was given a mask
        elif is_surely(self.query.shape[2] == self.key.shape[2]) and mask.is_skipped():
            self.mask = None

    def obstacle(self, keys: int) -> str | None:
        """Why no method can stand in for the model's own function over this many keys."""
        if unusual := self.unusual(keys):
            return unusual
        for name in ("softcap", "s_aux"):
            if self.arguments.get(name) is not None:
                return OBSTACLES[name]
        bias = self.arguments.get("position_bias")
        if bias is not None and (bias.grad_fn is not None or bias.any()):
            return OBSTACLES["position_bias"]
        window = self.arguments.get("sliding_window")
        reach = self.mask.pattern.before if self.mask is not None else window - 1 if window else None
        is_beyond = reach is None or (not torch.jit.is_tracing() and is_surely(reach >= keys - 1))
        return None if is_beyond else OBSTACLES["sliding_window"]

    def unusual(self, keys: int) -> str | None:
        """What kattn cannot even take apart."""
        query, key, mask = self.query, self.key, self.mask
        # Under autocast, RoPE leaves queries and keys wider than values.
        is_one_dtype = query.dtype == key.dtype == self.value.dtype or torch.is_autocast_enabled(query.device.type)
        if not (query.ndim == key.ndim == 4 and query.shape[0] == key.shape[0] and is_one_dtype):
            return "its queries, keys and values differ in batch or dtype"
        if mask is not None and not (isinstance(mask, Mask) and mask.describes(query.shape[0], query.shape[2], keys)):
            return "it was given a dense mask or a custom overlay"
        for name in self.module.kattn.unknown_keywords[self.stock]:
            if self.arguments.get(name) is not None:
                return f"it was given {name}, which only the model's own code knows"
        return None

    @property
    def is_causal(self) -> bool:
        if isinstance(self.mask, Mask):
            return self.mask.pattern.is_causal
        if self.mask is not None or self.stock == "eager":  # an eager function is causal by its mask alone
            return False
        return self._says_causal

    @property
    def _says_causal(self) -> bool:
        given = self.arguments.get("is_causal")
        return bool(getattr(self.module, "is_causal", True) if given is None else given)

    def for_method(self) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
        """The tensors and options for `kattn.attention`. No query is masked: models read padded positions."""
        mask, is_causal = self.mask, self.is_causal
        queries, keys = self.query.shape[2], self.key.shape[2]
        key_mask = segment_ids = None
        if mask is None:
            keys = queries if is_causal and queries > 1 and not is_surely(keys <= queries) else keys
        else:
            first, segment_ids = mask.first_query(), mask.pattern.segment_ids
            if is_causal and (queries > 1 or not isinstance(first, Tensor)):
                used = (int(first) if isinstance(first, Tensor) else first) + queries
                keys = keys if is_surely(keys <= used) else used  # a static cache has unused slots after the queries
            key_mask = mask.key_mask(keys)
            if is_causal and queries == 1 and isinstance(first, Tensor):  # masked, not cut: decoding keeps its shapes
                seen = (torch.arange(keys, device=first.device) <= first).expand(self.query.shape[0], keys)
                key_mask = seen if key_mask is None else key_mask & seen
        key, value = (x if is_surely(keys == x.shape[2]) else x[:, :, :keys] for x in (self.key, self.value))
        return (self.query, key, value), {
            "key_mask": key_mask,
            "segment_ids": segment_ids,
            "is_causal": is_causal,
            "independent_queries": not is_causal and (self.is_cross or not is_surely(queries == keys)),
            "scale": self.arguments.get("scaling"),
        }


def as_result(out: Tensor) -> Result:
    return out.transpose(1, 2).contiguous(), None
