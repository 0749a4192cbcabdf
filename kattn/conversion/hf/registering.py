"""`kattn.register`. transformers and peft have no hook after a model is built, so their loaders are wrapped."""

import contextvars
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import transformers
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.utils import cached_file

from kattn.conversion.hf import loading, lora, record
from kattn.conversion.hf.adapter import IMPLEMENTATIONS
from kattn.conversion.plan import convert, find_layers
from kattn.models import transformer

_NAME = IMPLEMENTATIONS["sdpa"]
_asked: contextvars.ContextVar[list[tuple[Any, str]] | None] = contextvars.ContextVar("asked", default=None)
"""While a loader runs: the models that were set to kattn's attention or marked, and to which."""


@functools.cache
def register() -> None:
    """Let transformers' loaders take `attn_implementation="kattn"`, models trained with kattn, and adapters of them.

    Every other model loads as before. Exported programs that hold kattn's ops load after this too.
    """
    pair, sequence = transformer.KattnForPairClassification, transformer.KattnForSequenceClassification
    causal, tokens = transformer.KattnForCausalLM, transformer.KattnForTokenClassification
    classes = {
        transformers.AutoModel: (causal, sequence, pair, tokens),  # the config's `architectures` picks one
        transformers.AutoModelForCausalLM: causal,
        transformers.AutoModelForSequenceClassification: (sequence, pair),
        transformers.AutoModelForTokenClassification: tokens,
    }
    for auto, own in classes.items():
        auto.register(transformer.KattnConfig, own, exist_ok=True)
    _wrap(PreTrainedModel, "from_pretrained", _from_pretrained)
    _wrap(PreTrainedModel, "_from_config", _from_config)
    _wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", _check_implementation)
    _wrap(PreTrainedModel, "set_attn_implementation", _set_implementation)
    if importlib.util.find_spec("peft") is not None:
        import peft

        _wrap(peft.config.PeftConfigMixin, "from_json_file", lambda stock, *x, **y: lora.unmarked(stock(*x, **y)))
        _wrap(peft.PeftModel, "load_adapter", _load_adapter)
        _wrap(PreTrainedModel, "load_adapter", _load_adapter)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the function that it replaces, and then that function's arguments."""
    found = getattr(owner, name)
    stock = getattr(found, "__func__", found)
    wrapped = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    setattr(owner, name, wrapped if stock is found else classmethod(wrapped))


def _check_implementation(stock: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
    """Build on the stock attention, and note that the model is to be converted."""
    asked = _asked.get()
    if asked is not None and attn_implementation in (_NAME, *record.MARKERS):
        asked.append((model, attn_implementation))
        attn_implementation = "eager" if (record.held_by(model) or {}).get("eager") else None
        model.config._attn_implementation = attn_implementation
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, loading.PROJECTIONS}
    return stock(model, attn_implementation, *args, **kwargs)


def _noting(build: Callable[[], Any]) -> tuple[Any, list[tuple[Any, str]]]:
    """What `build` gives, and the models in it that are still to be converted."""
    asked: list[tuple[Any, str]] = []
    token = _asked.set(asked)
    try:
        built = build()
    finally:
        _asked.reset(token)
    return built, [(model, name) for model, name in asked if not _is_converted(model)]


def _is_converted(model: Any) -> bool:
    return any(layer.mechanism is not None for layer in find_layers(model))


def _from_pretrained(stock: Any, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    path, hub = pretrained_model_name_or_path, {name: kwargs[name] for name in loading.HUB_OPTIONS if name in kwargs}
    if issubclass(kind, transformer.KattnModel) and path is not None:
        wants_report = kwargs.pop("output_loading_info", False)
        (model, report), _ = _noting(lambda: stock(kind, path, *args, output_loading_info=True, **kwargs))
        loading.finish_own(model, report, path, hub)
        return (model, report) if wants_report else model
    loaded, asked = _noting(lambda: stock(kind, path, *args, **kwargs))
    for model, name in asked:
        if name != _NAME or record.needs_training(vars(model.config).get("kattn") or {"layers": []}):
            source = model.name_or_path or path  # an adapter's base is elsewhere
            loading.resume(model, source, hub if str(source) == str(path) else hub | {"revision": None})
        else:
            convert(model)
    return loaded


def _from_config(stock: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
    if _asked.get() is not None:  # a part of a larger model
        return stock(kind, *args, **kwargs)
    built, asked = _noting(lambda: stock(kind, *args, **kwargs))
    for model, name in asked:
        if name == _NAME and not record.held_by(model):
            convert(model)
        else:
            loading.apply(model, loading.require_record(model.config, "the config"), None)
    return built


def _set_implementation(stock: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    if attn_implementation != _NAME or any("kattn" in module._modules for module in model.modules()):
        stock(model, attn_implementation, *args, **kwargs)
    elif not _is_converted(model):  # kattn's own model always is
        convert(model)


def _load_adapter(stock: Any, holder: Any, *args: Any, **kwargs: Any) -> Any:
    before = set(getattr(holder, "peft_config", ()))
    report = stock(holder, *args, **kwargs)
    path = args[0] if args else kwargs.get("model_id", kwargs.get("peft_model_id"))
    name = args[1] if len(args) > 1 else kwargs.get("adapter_name")
    config = holder.peft_config.get(name or next(iter(set(holder.peft_config) - before), "default"))
    conversion = record.of_adapter(config)
    if conversion is not None and record.needs_training(conversion):
        given = {
            **getattr(kwargs.get("load_config"), "download_kwargs", {}),
            **kwargs,
            **(kwargs.get("adapter_kwargs") or {}),
        }
        hub = {name: given[name] for name in loading.HUB_OPTIONS if given.get(name) is not None}
        model = holder if isinstance(holder, PreTrainedModel) else holder.get_base_model()
        loading.apply(model, conversion, load_file(cached_file(path, lora.TENSORS, **hub)))
    return report
