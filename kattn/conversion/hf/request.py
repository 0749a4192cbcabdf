"""One call of transformers' attention function, and what it means in `kattn.attention`'s terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kattn.conversion.hf.masks import Mask
from kattn.conversion.hf.source import eager_function, read_keywords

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
        kind: Any = type(self.module)
        own = eager_function(kind) if self.stock == "eager" else None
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
        elif self.query.shape[2] == self.key.shape[2] and mask.is_skipped():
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
        reach = (self.arguments.get("sliding_window") or keys) - 1 if self.mask is None else self.mask.pattern.before
        return OBSTACLES["sliding_window"] if reach is not None and reach < keys - 1 else None

    def unusual(self, keys: int) -> str | None:
        """What kattn cannot even take apart."""
        query, key, mask = self.query, self.key, self.mask
        if not (
            query.ndim == key.ndim == 4 and len(query) == len(key) and query.dtype == key.dtype == self.value.dtype
        ):
            return "its queries, keys and values differ in batch or dtype"
        if mask is not None and not (isinstance(mask, Mask) and mask.describes(len(query), query.shape[2], keys)):
            return "it was given a dense mask or a custom overlay"
        for name in read_keywords(self.function) - UNDERSTOOD:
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
            keys = min(keys, queries) if is_causal and queries > 1 else keys
        else:
            first, segment_ids = mask.first_query(), mask.pattern.segment_ids
            if is_causal and (queries > 1 or not isinstance(first, Tensor)):
                keys = min(keys, int(first) + queries)  # a static cache has unused slots after the queries
            key_mask = mask.key_mask(keys)
            if is_causal and queries == 1 and isinstance(first, Tensor):  # masked, not cut: decoding keeps its shapes
                used = (torch.arange(keys, device=first.device) <= first).expand(len(self.query), keys)
                key_mask = used if key_mask is None else key_mask & used
        key, value = (x if keys == x.shape[2] else x[:, :, :keys] for x in (self.key, self.value))
        return (self.query, key, value), {
            "key_mask": key_mask,
            "segment_ids": segment_ids,
            "is_causal": is_causal,
            "independent_queries": not is_causal and (self.is_cross or queries != keys),
            "scale": self.arguments.get("scaling"),
        }


def as_result(out: Tensor) -> Result:
    return out.transpose(1, 2).contiguous(), None
