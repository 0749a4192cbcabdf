"""Loading a saved conversion."""

import json
import os
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from kattn.conversion.hf.switching import FORMAT, MARKER
from kattn.conversion.layers import LayerStatus
from kattn.conversion.plan import find_layers, install
from kattn.methods.spelling import parse_method
from kattn.models import transformer

_PROJECTIONS = ".kattn.projections_"
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def is_converted(config: Any) -> bool:
    """Whether a config, fresh from disk, belongs to a converted model or to one of kattn's own."""
    return config._attn_implementation == MARKER or isinstance(config, transformer.KattnConfig)


def from_pretrained(path: str | os.PathLike[str], *, model_class: Any = None, **options: Any) -> Any:
    """What `save_pretrained` wrote for a converted or a trained model, in its saved class and with its methods.

    `model_class` is for classes outside transformers. `options` (`dtype`, `device_map`, ...) go to its
    `from_pretrained`. No code from the saved model runs.
    """
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    if isinstance(path, os.PathLike) and not Path(path).is_dir():
        raise FileNotFoundError(f"no such folder: {path}")
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False, **hub)
    if not is_converted(config):
        raise ValueError(f"{path} is not a converted model; load it with transformers and call kattn.convert")
    if isinstance(config, transformer.KattnConfig):
        return _load_own(path, config, model_class, hub, options)
    record = getattr(config, "kattn", None)
    if record is None:
        raise ValueError(f"{path} holds only a part of a converted model; save the model that kattn.convert was given")
    _require_format(path, record["format"], FORMAT)
    plan = [LayerStatus(entry["path"], parse_method(entry["method"]), entry["reason"]) for entry in record["layers"]]
    config._attn_implementation = options.pop("attn_implementation", "eager" if record["eager"] else None)

    model = _load_stock(
        model_class or _saved_class(config), path, config=config, use_safetensors=True, **hub, **options
    )
    layers = find_layers(model)
    if len(layers) != len(plan):
        raise ValueError(f"{path} describes {len(plan)} attention layers, but {type(model).__name__} has {len(layers)}")
    # Matched by order, as paths change with the class and the version of transformers.
    install(model, [status._replace(path=layer.path) for layer, status in zip(layers, plan)])
    saved = {int(key.rpartition("_")[2]): x for key, x in _saved_projections(path, hub, _PROJECTIONS).items()}
    for place, (layer, entry) in enumerate(zip(layers, record["layers"])):
        mechanism, index = layer.mechanism, entry.get("index", place)
        if mechanism is not None and getattr(mechanism, mechanism.buffer) is not None:
            if index not in saved:
                raise ValueError(f"{path} lacks the projections of {layer.path}")
            mechanism.set_projections(saved[index])
    return model


def _require_format(path: Any, saved: int, known: int) -> None:
    if saved > known:
        raise ValueError(f"{path} is in kattn's format {saved}, but this kattn reads up to {known}; upgrade it")


def _load_own(path: Any, config: Any, model_class: Any, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    _require_format(path, config.format, transformer.FORMAT)
    model_class = model_class or _saved_class(config)
    model, report = model_class.from_pretrained(
        path, config=config, use_safetensors=True, output_loading_info=True, **hub, **options
    )
    if report["missing_keys"]:
        raise ValueError(f"{path} lacks {', '.join(sorted(report['missing_keys']))}")
    for key, projections in _saved_projections(path, hub, ".mechanism.projections").items():
        model.get_submodule(key.rpartition(".")[0]).set_projections(projections)
    return model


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
    setattr(model_class, name, [*(ignored or []), _PROJECTIONS])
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
