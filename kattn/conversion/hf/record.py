"""What a config says of its model's conversion, which is how the conversion gets saved."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kattn.conversion.layers import NOT_CONVERTED, Layer
from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.spelling import method_table, parse_method

FORMAT = 3  # 2 lacks `others`, and 1 also the options added since, whose defaults are what it meant
# Saved as the attn_implementation of a model that softmax would ruin. Loaders that do not know it stop and quote it.
MARKER = "converted by kattn, so call kattn.register() first, or load it with kattn.from_pretrained"
MARKERS = (MARKER, "converted by kattn, so load it with kattn.from_pretrained")

Record = dict[str, Any]


def describe(layers: list[Layer], others: list[Layer], *, eager: bool) -> Record:
    """`layers` use transformers' attention interface or kattn's layer; `others` call SDPA themselves."""
    return {
        "format": FORMAT,
        "eager": eager,
        "layers": [_entry(layer, place) for place, layer in enumerate(layers)],
        "others": [_entry(layer, 0) for layer in others if layer.mechanism is not None],
    }


def _entry(layer: Layer, place: int) -> dict[str, Any]:
    path, method, reason = layer.status()
    index = getattr(layer.mechanism, "index", place)
    return {"path": path, "method": method_table(method), "reason": reason} | (
        {} if index == place else {"index": index}
    )


def of_adapter(config: Any) -> Record | None:
    """The record in one of peft's configs."""
    return (getattr(config, "auto_mapping", None) or {}).get("kattn")


def held_by(model: PreTrainedModel) -> Record | None:
    """An adapter's comes first, as it was saved later than its base."""
    adapters = (of_adapter(config) for config in vars(model).get("peft_config", {}).values())
    return next(filter(None, adapters), vars(model.config).get("kattn"))


def needs_training(record: Record) -> bool:
    return any(parse_method(entry["method"]).needs_training for entry in record["layers"] + record.get("others", []))


def require_format(source: Any, saved: int, known: int = FORMAT) -> None:
    if saved > known:
        raise ValueError(f"{source} is in kattn's format {saved}, but this kattn reads up to {known}; upgrade it")


def match(record: Record, model: nn.Module, layers: list[Layer], others: list[Layer]) -> dict[str, dict[str, Any]]:
    """Each layer's entry, by its path. `layers` go by order, as paths change with the version of transformers."""
    source = getattr(model, "name_or_path", "") or "the config"
    require_format(source, record["format"])
    if len(layers) != len(record["layers"]):
        raise ValueError(
            f"{source} describes {len(record['layers'])} attention layers, but {type(model).__name__} has "
            f"{len(layers)}; load it in the class that it was saved in, or give kattn.convert a method"
        )
    found = {layer.path: {"index": n, **entry} for n, (layer, entry) in enumerate(zip(layers, record["layers"]))}
    for layer in others:
        entries = (x for x in record.get("others", []) if is_same_place(layer.path, x["path"]))
        found[layer.path] = next(entries, {"method": method_table(Exact()), "reason": NOT_CONVERTED})
    return found


def is_same_place(first: str, second: str) -> bool:
    """A class with a head puts a prefix on the paths of its body."""
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def choice(entry: dict[str, Any]) -> tuple[Method, str | None]:
    return parse_method(entry["method"]), entry["reason"]
