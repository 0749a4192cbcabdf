"""Recognising a transformers attention layer, and what stands in the way of approximating it."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kattn.conversion.hf.request import OBSTACLES, UNDERSTOOD
from kattn.conversion.hf.source import eager_function, passed_keywords, tests_mask_type, words
from kattn.conversion.layers import ancestors, first_size, setting
from kattn.methods.base import Heads

_CROSS = re.compile(r"cross_?att|encoder_attn|EncDecAttention", re.IGNORECASE)
_POSITION_TABLES = ("position_embeddings", "position_embedding", "embed_positions", "wpe")
_RELATIVE = {"position_embeddings", "rotary_emb"}  # a table beside these may go unused
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_WIDTHS = ("hidden_size", "dim", "embed_dim")
_HEAD_SIZES = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")


def is_attention(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in words(module) and hasattr(module, "config")


def hides_positions(module: nn.Module) -> bool:
    """Whether this is an encoder that takes `position_ids` and other arguments, but may not hand the former on."""
    return {"create_bidirectional_mask", "position_ids", "kwargs"} <= words(module)


def facts(path: str, modules: dict[str, nn.Module]) -> dict[str, Any]:
    """The fields of the `Layer` at `path`."""
    module: Any = modules[path]
    around = ancestors(path, modules) or [module]
    says_causal = bool(getattr(module, "is_causal", False))
    is_cross = not says_causal and bool(
        _CROSS.search(f"{path} {type(module).__name__}")
        or getattr(module, "is_cross_attention", False)
        or any(getattr(sibling, "is_causal", False) for sibling in around[0].children())
    )
    # CLIP's text layers only learn that they are causal from the mask that their model builds.
    builders = next(
        (found for m in around if (found := words(m) & {"create_causal_mask", "create_bidirectional_mask"})), None
    )
    is_causal = (
        not is_cross
        and (says_causal or builders == {"create_causal_mask"})
        and getattr(module.config, "is_causal", True)
    )
    heads, obstacles, barrier = _heads(module), _obstacles(module, is_cross), _barrier(module, modules)
    return {
        "dim": _dim(module, heads[0]),
        "heads": heads,
        "is_causal": is_causal,
        "is_cross": is_cross,
        "obstacle": OBSTACLES[obstacles[0]] if obstacles else None,
        "barrier": barrier,
        "longest": None if is_cross or words(module) & _RELATIVE else _longest(around),
        "skips_work": not barrier
        and "position_bias" not in obstacles
        and ("sliding_window" in obstacles or (is_causal and bool(obstacles))),
    }


def _longest(around: list[nn.Module]) -> int | None:
    """The size of a table of positions, which no input can exceed. Rotary positions and images have no such limit."""
    for ancestor in around:
        for holder in (ancestor, getattr(ancestor, "embeddings", None)):
            for name in _POSITION_TABLES:
                table = getattr(holder, name, None)
                if isinstance(table, nn.Embedding) and not hasattr(holder, "patch_size"):
                    return table.num_embeddings
        if isinstance(ancestor, PreTrainedModel):
            break
    return None


def _heads(module: Any) -> Heads:
    heads = first_size((module, module.config), _HEAD_COUNTS) or 1
    return heads, heads // (first_size((module,), ("num_key_value_groups",)) or 1)


def _dim(module: Any, heads: int) -> int:
    """A guess that proves wrong leaves exact the calls that need projections."""
    if dim := first_size((module,), _HEAD_SIZES) or first_size((module.config,), ("head_dim",)):
        return dim
    width = first_size((getattr(module, "q_proj", None),), ("out_features",)) or first_size(
        (module, module.config), _WIDTHS
    )
    return (width or heads) // heads


def _obstacles(module: Any, is_cross: bool) -> list[str]:
    used = words(module)
    window = getattr(module, "sliding_window", setting(module.config, "sliding_window"))
    present = {
        "softcap": "attn_logit_softcapping" in used and getattr(module, "attn_logit_softcapping", None),
        "s_aux": getattr(module, "sinks", None) is not None,
        "position_bias": "position_bias" in used and not is_cross,  # T5's cross-attention bias is all zeros
        "sliding_window": "sliding_window" in used
        and window
        and window < getattr(module.config, "max_position_embeddings", 2**62),
    }
    if getattr(module.config, "alibi", False):  # Falcon's, which arrives inside the mask
        present["position_bias"] = True
    return [name for name, found in present.items() if found]


def _barrier(module: Any, modules: dict[str, nn.Module]) -> str | None:
    """A layer with arguments of its own may build no mask for an attention function that it does not know.

    Layers with one config switch together, so what bars one bars all.
    """
    kinds: set[Any] = {type(m) for m in modules.values() if vars(m).get("config") is module.config and is_attention(m)}
    if unknown := set().union(*map(passed_keywords, kinds)) - UNDERSTOOD:
        return f"its attention takes {', '.join(sorted(unknown))}, which only the model's own code knows"
    if any(map(tests_mask_type, kinds)):
        return "it needs a dense mask"
    if module.config._attn_implementation == "eager" and not all(map(eager_function, kinds)):
        return "its eager attention function cannot be found"
    return None
