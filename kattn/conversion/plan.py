"""`convert` and `restore`."""

import copy
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedConfig

from kattn.conversion.hf.adapter import IMPLEMENTATION, Adapter, pass_cache, pass_positions
from kattn.conversion.hf.layers import OBSTACLES, Layer, can_keep_state, find_layers, hides_positions
from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.refined import Refined
from kattn.methods.spelling import MethodLike, method_table, parse_method
from kattn.nn.attention import Attention
from kattn.nn.mechanism import Mechanism

FORMAT = 2  # 1 lacks the options added since, whose defaults are what it meant
# Saved as the model's attn_implementation. Nothing is registered under it, so every other loader stops and quotes it.
MARKER = "converted by kattn, so load it with kattn.from_pretrained"

Model = TypeVar("Model", bound=nn.Module)
Choice = MethodLike | Mapping[str, MethodLike]


class LayerStatus(NamedTuple):
    path: str
    method: Method
    reason: str | None  # why it keeps exact attention


def convert(model: Model, method: Choice | None = None) -> Model:
    """Replace the attention of a transformers model, or of any module with `kattn.Attention` layers, in place.

    `method` is `Refined()` by default. A mapping from module path patterns to methods chooses by layer: the first
    pattern that matches a run of whole path components wins, and unmatched layers stay exact. Layers that a method
    cannot express stay exact too; `layer_status` says which and why. If no layer would change, this raises and
    leaves the model as it was.
    """
    layers = require_layers(model)
    plan = make_plan(layers, Refined() if method is None else method)
    require_change(model, plan)
    install(model, plan)
    if names := sorted({type(status.method).__name__ for status in plan if status.method.needs_training}):
        warnings.warn(
            f"{' and '.join(names)} cannot follow attention that was trained with softmax: a pretrained model needs "
            "training after this conversion. kattn.Refined() needs none.",
            stacklevel=2,
        )
    return model


def restore(model: Model) -> Model:
    """Give a converted model back the attention it had, in place."""
    for layer in find_layers(model):
        module = layer.module
        if "kattn" in module._modules:
            del module.kattn
        if "_kattn_original" in vars(module):
            module.mechanism = vars(module).pop("_kattn_original").to(module.out_proj.weight.device)
    for hook in vars(model).pop("_kattn_hooks", []):
        hook.remove()
    for config, implementation in vars(model).pop("_kattn_configs", []):
        config._attn_implementation_internal = implementation
    for config in _configs(model):
        if config._attn_implementation == IMPLEMENTATION:
            config._attn_implementation_internal = "eager"
        if vars(config).get("attn_implementation") == MARKER:
            del config.attn_implementation
        vars(config).pop("kattn", None)
    return model


def layer_status(model: nn.Module) -> list[LayerStatus]:
    """Each attention layer's path, its method, and why it kept exact attention if it did."""
    return [
        LayerStatus(layer.path, Exact(), "not converted")
        if (mechanism := mechanism_of(layer)) is None
        else LayerStatus(layer.path, mechanism.method, getattr(mechanism, "reason", None))
        for layer in find_layers(model)
    ]


def mechanism_of(layer: Layer) -> Mechanism | None:
    return getattr(layer.module, "mechanism" if isinstance(layer.module, Attention) else "kattn", None)


def require_layers(model: nn.Module) -> list[Layer]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch model, not {type(model).__name__}")
    layers = find_layers(model)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no layer that uses transformers' attention interface or kattn.Attention"
        )
    return layers


def require_change(model: nn.Module, plan: list[LayerStatus]) -> None:
    if all(status.reason for status in plan):
        reasons = "; ".join(dict.fromkeys(str(status.reason) for status in plan))
        raise ValueError(f"no layer of {type(model).__name__} would change: {reasons}")


def make_plan(layers: list[Layer], choice: Choice) -> list[LayerStatus]:
    by_pattern: Any = choice if isinstance(choice, Mapping) and "name" not in choice else {"*": choice}
    methods = {pattern: parse_method(method) for pattern, method in by_pattern.items()}
    for pattern in methods:
        if not any(_matches(layer.path, pattern) for layer in layers):
            raise ValueError(f"{pattern!r} matches no attention layer; their paths look like {layers[0].path!r}")
    plan = []
    for layer in layers:
        method = next((method for pattern, method in methods.items() if _matches(layer.path, pattern)), None)
        reason = "no pattern matches it" if method is None else layer.exact_reason(method)
        plan.append(LayerStatus(layer.path, Exact() if reason or method is None else method, reason))
    return plan


def _matches(path: str, pattern: str) -> bool:
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def install(model: nn.Module, plan: list[LayerStatus]) -> None:
    """Convert by `plan`, which has an entry for each of `find_layers`, in order."""
    restore(model)
    layers = find_layers(model)
    if not all(isinstance(layer.module, Attention) for layer in layers):
        _detach_configs(model)
    separate = not all(status.method.is_exact for status in plan)
    for index, (layer, (_, method, reason)) in enumerate(zip(layers, plan, strict=True)):
        module = layer.module
        device = next((p.device for p in module.parameters() if not p.is_meta), "cpu")
        if isinstance(module, Attention):
            vars(module)["_kattn_original"] = module.mechanism
            module.mechanism = Mechanism(method, layer.dim, layer.heads, draw=index).to(device)
        else:
            module.kattn = Adapter(layer, index, method, reason, stock=_stock(layer), separate=separate).to(device)

    used = [layer.module.config for layer in layers if not isinstance(layer.module, Attention)]
    if not used:
        return
    record = {
        "format": FORMAT,
        "eager": any(config._attn_implementation == "eager" for config in used),
        "layers": [{"path": path, "method": method_table(method), "reason": reason} for path, method, reason in plan],
    }
    encoders = filter(hides_positions, model.modules())
    vars(model)["_kattn_hooks"] = [m.register_forward_pre_hook(pass_positions, with_kwargs=True) for m in encoders]
    vars(model)["_kattn_hooks"] += [
        layer.module.register_forward_pre_hook(pass_cache, with_kwargs=True)
        for layer, status in zip(layers, plan)
        if status.method.keeps_state and can_keep_state(layer)
    ]
    configs = _configs(model)
    vars(model)["_kattn_configs"] = [(config, config._attn_implementation) for config in configs]
    for config in configs:
        config.attn_implementation = MARKER
    configs[0].kattn = record
    for config in used:
        config._attn_implementation_internal = IMPLEMENTATION


def _stock(layer: Layer) -> str:
    """The model's own function for what stays exact. SDPA stands in for flash and flex attention where it can."""
    original = layer.module.config._attn_implementation
    if original in ("sdpa", "eager"):
        return original
    return "eager" if layer.obstacle in (OBSTACLES["softcap"], OBSTACLES["s_aux"]) else "sdpa"


def _configs(model: nn.Module) -> list[Any]:
    """Every distinct config, the model's own first. Some models give their parts copies."""
    found = {id(c): c for module in model.modules() for c in vars(module).values() if isinstance(c, PreTrainedConfig)}
    return list(found.values())


def _detach_configs(model: nn.Module) -> None:
    """Give the model configs of its own, so that others built from the same objects do not switch with it."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, memo))
