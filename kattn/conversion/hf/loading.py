"""Loading a saved conversion."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from kattn.conversion.hf import record
from kattn.conversion.hf.switching import recorded_layers
from kattn.conversion.layers import LayerStatus
from kattn.conversion.plan import find_layers, install
from kattn.models import transformer

PROJECTIONS = ".kattn.projections"
HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def is_converted(config: Any) -> bool:
    """Whether a config, fresh from disk, belongs to a converted model or to one of kattn's own."""
    is_marked = config._attn_implementation in record.MARKERS
    return is_marked or "kattn" in vars(config) or isinstance(config, transformer.KattnConfig)


def from_pretrained(path: str | os.PathLike[str], *, model_class: Any = None, **options: Any) -> Any:
    """What `save_pretrained` wrote for a converted or a trained model, in its saved class and with its methods.

    `model_class` is for classes outside transformers. `options` (`dtype`, `device_map`, ...) go to its
    `from_pretrained`. No code from the saved model runs.
    """
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    if isinstance(path, os.PathLike) and not Path(path).is_dir():
        raise FileNotFoundError(f"no such folder: {path}")
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False, **hub)
    if not is_converted(config):
        raise ValueError(f"{path} is not a converted model; load it with transformers and call kattn.convert")
    model_class, options = model_class or _saved_class(config), {"config": config, "use_safetensors": True, **options}
    if isinstance(config, transformer.KattnConfig):
        record.require_format(path, config.format, transformer.FORMAT)
        model, report = model_class.from_pretrained(path, output_loading_info=True, **hub, **options)
        finish_own(model, report, path, hub)
        return model
    is_eager = require_record(config, path)["eager"]
    config._attn_implementation = options.pop("attn_implementation", "eager" if is_eager else None)
    model = _load_stock(model_class, path, **hub, **options)
    resume(model, path, hub)
    return model


def require_record(config: Any, source: Any) -> record.Record:
    if "kattn" not in vars(config):
        raise ValueError(
            f"{source} holds only a part of a converted model; save the model that kattn.convert was given"
        )
    record.require_format(source, config.kattn["format"])
    return config.kattn


def resume(model: Any, path: Any, hub: dict[str, Any]) -> None:
    """Give a model that was loaded from `path` on its stock attention the conversion that was saved there."""
    saved = require_record(model.config, path)
    apply(model, saved, _saved_projections(path, hub, PROJECTIONS) if record.needs_training(saved) else {})


def apply(model: Any, saved: record.Record, tensors: dict[str, Tensor] | None) -> None:
    """Convert by a record. With no `tensors`, the projections are drawn anew."""
    entries = record.match(saved, model, *recorded_layers(model))
    layers = find_layers(model)
    install(model, [LayerStatus(layer.path, *record.choice(entries[layer.path])) for layer in layers])
    for layer in layers:
        mechanism, entry = layer.mechanism, entries[layer.path]
        if tensors is None or mechanism is None or getattr(mechanism, mechanism.buffer) is None:
            continue
        name = f"kattn.projections_{entry['index']}" if "index" in entry else layer.path + PROJECTIONS
        found = next((x for key, x in tensors.items() if record.is_same_place(key, name)), None)
        if found is None:
            raise ValueError(f"{model.name_or_path} lacks the projections of {layer.path}")
        mechanism.set_projections(found)


def finish_own(model: Any, report: dict[str, Any], path: Any, hub: dict[str, Any]) -> None:
    """For one of kattn's own models, which transformers has just loaded."""
    record.require_format(path, model.config.format, transformer.FORMAT)
    is_own_class = type(model).__name__ in (model.config.architectures or [type(model).__name__])
    if missing := [name for name in report["missing_keys"] if is_own_class or not name.startswith("head.")]:
        raise ValueError(f"{path} lacks {', '.join(sorted(missing))}")
    for key, projections in _saved_projections(path, hub, ".mechanism.projections").items():
        model.get_submodule(key.rpartition(".")[0]).set_projections(projections)


def known_class(config: Any) -> Any:
    """The class that a model was saved in, if it is one of transformers' or of kattn's; or else None."""
    name = (config.architectures or [""])[0]
    found = getattr(transformer if name.startswith("Kattn") else transformers, name, None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _saved_class(config: Any) -> Any:
    if (found := known_class(config)) is None:
        name = (config.architectures or [""])[0]
        raise ValueError(f"the saved class {name!r} is not one of transformers' models; pass it as model_class")
    return found


def _load_stock(model_class: Any, path: Any, **options: Any) -> Any:
    # The projections load afterwards, so transformers should not report them as unexpected.
    name = "_keys_to_ignore_on_load_unexpected"
    ignored = getattr(model_class, name, None)
    setattr(model_class, name, [*(ignored or []), PROJECTIONS])
    try:
        return model_class.from_pretrained(path, **options)
    finally:
        setattr(model_class, name, ignored)


def _saved_projections(path: Any, hub: dict[str, Any], mark: str) -> dict[str, Tensor]:
    """Read apart from the weights, which `dtype` would round."""
    names = {SAFE_WEIGHTS_NAME}
    if not cached_file(path, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False, **hub):
        index = json.loads(Path(cached_file(path, SAFE_WEIGHTS_INDEX_NAME, **hub)).read_text(encoding="utf-8"))
        names = {name for key, name in index["weight_map"].items() if mark in key}
    found: dict[str, Tensor] = {}
    for name in names:
        with safe_open(cached_file(path, name, **hub), "pt") as file:
            keys = [key for key in file.keys() if mark in key]  # noqa: SIM118
            found |= {key: file.get_tensor(key).clone() for key in keys}
    return found
