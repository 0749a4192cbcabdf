"""Finding a model's attention layers, and what stands in the way of approximating each."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from kattn.methods.base import Heads, Method
from kattn.nn.attention import Attention

OBSTACLES = {
    "softcap": "it soft-caps its logits",
    "s_aux": "it has learned attention sinks",
    "position_bias": "it adds a dense position bias",
    "sliding_window": "it has a sliding window",
}
"""By the argument of transformers' attention functions that carries each."""

_CROSS = re.compile(r"cross_?att|encoder_attn|EncDecAttention", re.IGNORECASE)
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_HEAD_SIZES = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")


@dataclass(frozen=True)
class Layer:
    path: str
    module: Any
    dim: int
    heads: Heads
    is_causal: bool = False
    is_cross: bool = False
    obstacle: str | None = None

    def exact_reason(self, method: Method) -> str | None:
        """Why `method` cannot approximate this layer."""
        if method.is_exact:
            return None
        return (
            self.obstacle
            or method.refusal(is_causal=self.is_causal)
            or method.exact_reason(independent_queries=self.is_cross)
        )


def find_layers(model: nn.Module) -> list[Layer]:
    """Every `kattn.Attention`, and every module that calls transformers' attention interface, in order."""
    modules = dict(model.named_modules())
    return [
        Layer(path, module, module.head_dim, module.heads, is_causal=_in_causal_block(path, modules))
        if isinstance(module, Attention)
        else _describe(path, modules)
        for path, module in modules.items()
        if isinstance(module, Attention) or ("ALL_ATTENTION_FUNCTIONS" in _words(module) and hasattr(module, "config"))
    ]


def _in_causal_block(path: str, modules: dict[str, nn.Module]) -> bool:
    return getattr(modules[path.rpartition(".")[0]], "is_causal", False) is True


def hides_positions(module: nn.Module) -> bool:
    """Whether this is an encoder that takes `position_ids` and other arguments, but may not hand the former on."""
    return {"create_bidirectional_mask", "position_ids", "kwargs"} <= _words(module)


def can_keep_state(layer: Layer) -> bool:
    """Whether a layer passes extra arguments on to its attention function, and nothing else reads its cache."""
    module = layer.module
    if isinstance(module, Attention) or not layer.is_causal or not isinstance(getattr(module, "layer_idx", None), int):
        return False
    # Whisper's own `generate` takes the cached keys apart.
    is_read = getattr(module.config, "num_kv_shared_layers", None) or module.config.model_type == "whisper"
    return not is_read and "kwargs" in _words(module)


def _words(module: nn.Module) -> set[Any]:
    """The names in a module's forward. Capability flags are unreliable, and a model may need inputs we cannot guess."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None:
        return set()
    return {*code.co_names, *code.co_varnames, *(c for c in code.co_consts if isinstance(c, str))}


def _describe(path: str, modules: dict[str, nn.Module]) -> Layer:
    module: Any = modules[path]
    parts = path.split(".")
    ancestors = [modules[".".join(parts[:n])] for n in reversed(range(len(parts)))]
    says_causal = bool(getattr(module, "is_causal", False))
    is_cross = not says_causal and bool(
        _CROSS.search(f"{path} {type(module).__name__}")
        or getattr(module, "is_cross_attention", False)
        or any(getattr(sibling, "is_causal", False) for sibling in ancestors[0].children())
    )
    # CLIP's text layers only learn that they are causal from the mask that their model builds.
    builders = next(
        (found for m in ancestors if (found := _words(m) & {"create_causal_mask", "create_bidirectional_mask"})), None
    )
    config = module.config
    dim = next((getattr(module, name) for name in _HEAD_SIZES if isinstance(getattr(module, name, None), int)), None)
    return Layer(
        path,
        module,
        dim or getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        _heads(module),
        is_causal=not is_cross
        and (says_causal or builders == {"create_causal_mask"})
        and getattr(config, "is_causal", True),
        is_cross=is_cross,
        obstacle=_obstacle(module, is_cross),
    )


def _heads(module: Any) -> Heads:
    counts = (getattr(owner, name, None) for owner in (module, module.config) for name in _HEAD_COUNTS)
    heads = next((count for count in counts if isinstance(count, int)), 1)
    return heads, heads // getattr(module, "num_key_value_groups", 1)


def _obstacle(module: Any, is_cross: bool) -> str | None:
    words = _words(module)
    window = getattr(module, "sliding_window", getattr(module.config, "sliding_window", None))
    present = {
        "softcap": "attn_logit_softcapping" in words and getattr(module, "attn_logit_softcapping", None),
        "s_aux": getattr(module, "sinks", None) is not None,
        "position_bias": "position_bias" in words and not is_cross,  # T5's cross-attention bias is all zeros
        "sliding_window": "sliding_window" in words
        and window
        and window < getattr(module.config, "max_position_embeddings", 2**62),
    }
    return next((OBSTACLES[name] for name, found in present.items() if found), None)
