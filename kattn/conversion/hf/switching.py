"""Switching a transformers model to its adapters and back. Its configs and hooks follow from what the layers hold."""

import weakref
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel

from kattn.conversion.hf import discovery, family
from kattn.conversion.hf.adapter import IMPLEMENTATIONS, Adapter
from kattn.conversion.hf.cache import can_keep_state, pass_cache
from kattn.conversion.hf.request import POSITIONS
from kattn.conversion.layers import NOT_CONVERTED, Layer, layers_of
from kattn.conversion.own import OwnLayer
from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.spelling import method_table

FORMAT = 2  # 1 lacks the options added since, whose defaults are what it meant
# Saved as the model's attn_implementation. Nothing is registered under it, so every other loader stops and quotes it.
MARKER = "converted by kattn, so load it with kattn.from_pretrained"
_HOOK = "_kattn_hook"


class TransformersLayer(Layer):
    """A module that calls transformers' attention interface."""

    @classmethod
    def describe(cls, path: str, modules: dict[str, nn.Module]) -> Self | None:
        module = modules[path]
        return cls(path, module, **discovery.facts(path, modules)) if discovery.is_attention(module) else None

    @property
    def adapter(self) -> Any:
        return self.module._modules.get("kattn")

    @property
    def mechanism(self) -> Adapter | None:
        """None too while `set_attn_implementation` has the model on other attention."""
        adapter = self.adapter
        is_off = adapter is not None and adapter.was_switched_on and not adapter.is_switched_on(self.module.config)
        return None if is_off else adapter

    @property
    def original(self) -> str | None:
        if not Adapter.is_switched_on(self.module.config):
            return self.module.config._attn_implementation
        return "eager" if self.adapter is None else self.adapter.original

    def attach(self, method: Method, reason: str | None, draw: int) -> None:
        if self.barrier and not reason:  # a saved plan may come from a version that saw none
            method, reason = Exact(), self.barrier
        old, new = self.adapter, Adapter(self, method, reason, draw, self.original).to(self.device)
        if old is not None and old.method == method:
            setattr(new, new.buffer, getattr(old, old.buffer))
        self.module.kattn = new

    def detach(self) -> None:
        if self.adapter is not None:
            self.attach(Exact(), NOT_CONVERTED, 0)  # it may share a config with layers that stay converted

    @classmethod
    def settle(cls, model: nn.Module) -> None:
        if any(layer.adapter is not None or Adapter.is_switched_on(layer.module.config) for layer in _layers(model)):
            for whole in family.outermost(model):
                _settle(whole)


def _layers(model: nn.Module) -> list[Any]:
    return layers_of(model, [TransformersLayer])


def _settle(model: nn.Module) -> None:
    family.detach_configs(model)
    layers = _layers(model)
    for index, layer in enumerate(layers):
        if layer.adapter is None:
            layer.attach(Exact(), NOT_CONVERTED, index)
        layer.adapter.number(index)
        layer.adapter.is_cross = layer.is_cross  # which the part that was converted may not have shown
    by_config: dict[int, list[TransformersLayer]] = {}
    for layer in layers:
        by_config.setdefault(id(layer.module.config), []).append(layer)
    for sharing in by_config.values():
        _switch(sharing)
    _clear(model)
    if all(layer.adapter.reason == NOT_CONVERTED for layer in layers):
        for layer in layers:
            del layer.module.kattn
    else:
        _add_hooks(model, layers)
        _record(model)


def _switch(layers: list[TransformersLayer]) -> None:
    """Layers with one config switch together."""
    wanted = [x.adapter for x in layers if x.mechanism is not None and x.adapter.reason != NOT_CONVERTED]
    config, original = layers[0].module.config, layers[0].original
    if not wanted or any(layer.barrier for layer in layers):
        config._attn_implementation_internal = original
        return
    stock = "eager" if any(adapter.stock == "eager" for adapter in wanted) else "sdpa"
    for layer in layers:
        layer.adapter.original, layer.adapter.stock, layer.adapter.was_switched_on = original, stock, True
    config._attn_implementation_internal = IMPLEMENTATIONS[stock]


def _clear(model: nn.Module) -> None:
    for module in model.modules():
        if _HOOK in vars(module):
            vars(module).pop(_HOOK).remove()
        if isinstance(vars(module).get("set_attn_implementation"), _SetImplementation):
            del module.set_attn_implementation
    for config in family.configs(model):
        if vars(config).get("attn_implementation") == MARKER:
            del config.attn_implementation
        vars(config).pop("kattn", None)


def _add_hooks(model: nn.Module, layers: list[TransformersLayer]) -> None:
    hooks: dict[nn.Module, Any] = dict.fromkeys(filter(discovery.hides_positions, model.modules()), _pass_positions)
    approximates = not all(layer.status().method.is_exact for layer in layers)
    for layer in layers:
        layer.adapter.separate = approximates
        if (layer.adapter.method.keeps_state or layer.adapter.method.keeps_keys) and can_keep_state(layer):
            hooks[layer.module] = pass_cache
    for module, hook in hooks.items():
        vars(module)[_HOOK] = module.register_forward_pre_hook(hook, with_kwargs=True)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["set_attn_implementation"] = _SetImplementation(module)


def _pass_positions(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook that lets the attention function see `position_ids`, and with them packed documents."""
    return None if kwargs.get("position_ids") is None else (args, {**kwargs, POSITIONS: kwargs["position_ids"]})


def _record(model: nn.Module) -> None:
    """Write the conversion into the config of every model that could be saved. Of those that share one, the largest."""
    for part in model.modules():
        if not isinstance(part, PreTrainedModel) or "kattn" in vars(part.config):
            continue
        layers = layers_of(part, [OwnLayer, TransformersLayer])
        converted = [x for x in layers if isinstance(x, TransformersLayer) and x.status().reason != NOT_CONVERTED]
        if converted:
            for config in (part.config, *(layer.module.config for layer in converted)):
                config.attn_implementation = MARKER
            part.config.kattn = {
                "format": FORMAT,
                "eager": any(layer.original == "eager" for layer in converted),
                "layers": [_entry(layer, place) for place, layer in enumerate(layers)],
            }


def _entry(layer: Layer, place: int) -> dict[str, Any]:
    path, method, reason = layer.status()
    index = getattr(layer.mechanism, "index", place)
    return {"path": path, "method": method_table(method), "reason": reason} | (
        {} if index == place else {"index": index}
    )


class _SetImplementation:
    """A converted model's `set_attn_implementation`: its class's, and then what it saves is put right."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = weakref.ref(model)  # a cycle would hold the weights until the next collection

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = self.model()
        type(model).set_attn_implementation(model, *args, **kwargs)
        TransformersLayer.settle(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model(),)
