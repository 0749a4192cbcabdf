"""Switching a transformers model to its adapters and back. Its configs and hooks follow from what the layers hold."""

import weakref
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel

from kattn.conversion.hf import discovery, family, lora, record, source
from kattn.conversion.hf.adapter import IMPLEMENTATIONS, Adapter
from kattn.conversion.hf.cache import can_keep_state, pass_cache
from kattn.conversion.hf.request import POSITIONS
from kattn.conversion.layers import NOT_CONVERTED, Layer, layers_of
from kattn.conversion.own import OwnLayer
from kattn.conversion.sdpa.layer import SdpaLayer
from kattn.methods.base import Method
from kattn.methods.exact import Exact

_HOOK, _SAVING_HOOK = "_kattn_hook", "_kattn_saving_hook"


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
        if layers_of(model, [TransformersLayer, SdpaLayer]):
            for whole in family.outermost(model):
                if _is_touched(whole):
                    _settle(whole)

    @classmethod
    def saved_plan(cls, model: nn.Module) -> dict[str, tuple[Method, str | None]]:
        plan: dict[str, tuple[Method, str | None]] = {}
        for path, part in model.named_modules():
            saved = record.held_by(part) if isinstance(part, PreTrainedModel) else None
            # One that needs training, but is not running, was loaded on other attention on purpose.
            if saved is None or _is_converted(part) or record.needs_training(saved):
                continue
            inside = [f"{path}.{x.path}".strip(".") for kind in recorded_layers(part) for x in kind]
            if not plan.keys() & inside:
                entries = record.match(saved, part, *recorded_layers(part))
                plan |= {f"{path}.{name}".strip("."): record.choice(entry) for name, entry in entries.items()}
        return plan


def _is_converted(model: nn.Module) -> bool:
    return any("kattn" in module._modules for module in model.modules())


def _is_touched(model: nn.Module) -> bool:
    """Whether it has a conversion, or the traces of one."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    is_on = any(layer.adapter is not None or Adapter.is_switched_on(layer.module.config) for layer in _layers(model))
    return is_on or any(record.held_by(part) or _is_converted(part) for part in parts)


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
        for name in {_HOOK, _SAVING_HOOK} & vars(module).keys():
            vars(module).pop(name).remove()
        lora.forget(module)
        if isinstance(vars(module).get("set_attn_implementation"), _SetImplementation):
            del module.set_attn_implementation
    for config in family.configs(model):
        if vars(config).get("attn_implementation") in record.MARKERS:
            del config.attn_implementation
        vars(config).pop("kattn", None)


def _add_hooks(model: nn.Module, layers: list[TransformersLayer]) -> None:
    hooks: dict[nn.Module, Any] = dict.fromkeys(filter(discovery.hides_positions, model.modules()), _pass_positions)
    approximates = not all(layer.status().method.is_exact for layer in layers)
    homes = {type(module).__module__ for module in model.modules() if isinstance(module, PreTrainedModel)}
    may_have_overlay = any(source.mentions(home, "block_sequence_ids") for home in homes)
    for layer in layers:
        layer.adapter.separate, layer.adapter.may_have_overlay = approximates, may_have_overlay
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
        layers, others = recorded_layers(part)
        converted = [x for x in layers if isinstance(x, TransformersLayer) and x.status().reason != NOT_CONVERTED]
        if converted or any(layer.mechanism is not None for layer in others):
            part.config.kattn = record.describe(layers, others, eager=any(x.original == "eager" for x in converted))
            vars(part)[_SAVING_HOOK] = part.register_state_dict_pre_hook(lora.prepare)
            if record.needs_training(part.config.kattn):
                for config in (part.config, *(layer.module.config for layer in converted)):
                    config.attn_implementation = record.MARKER


def recorded_layers(model: nn.Module) -> tuple[list[Layer], list[Layer]]:
    """A record's `layers` and `others`."""
    found = layers_of(model, [OwnLayer, TransformersLayer, SdpaLayer])
    return [x for x in found if not isinstance(x, SdpaLayer)], [x for x in found if isinstance(x, SdpaLayer)]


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
