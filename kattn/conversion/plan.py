"""`convert` and `restore`."""

import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from kattn.conversion.kinds import KINDS, NONE_FOUND
from kattn.conversion.layers import Layer, LayerStatus, layers_of
from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.refined import Refined
from kattn.methods.spelling import MethodLike, parse_method
from kattn.nn.mechanism import Mechanism

Model = TypeVar("Model", bound=nn.Module)
Choice = MethodLike | Mapping[str, MethodLike]


def convert(model: Model, method: Choice | None = None) -> Model:
    """Replace the attention of a transformers model, or of any module with `kattn.Attention` layers, in place.

    `method` is `Refined()` by default. A mapping from module path patterns to methods chooses by layer: the first
    pattern that matches a run of whole path components wins, and unmatched layers stay exact. Layers that a method
    cannot express stay exact too; `layer_status` says which and why. A layer that has its method already keeps what
    it has learned. If no layer would change or get faster, this raises and leaves the model as it was.
    """
    layers, choice = require_layers(model), Refined() if method is None else method
    plan = make_plan(layers, choice)
    # Faster exact attention is what Refined is asked for, but no stand-in for a method that is to be trained.
    asked = zip(layers, _choose(layers, choice))
    if not any(layer.skips_work and wanted and not wanted.needs_training for layer, wanted in asked):
        require_change(model, plan)
    before = layer_status(model)
    install(model, plan)
    if names := sorted({type(s.method).__name__ for s in plan if s.method.needs_training and s not in before}):
        warnings.warn(
            f"{' and '.join(names)} cannot follow attention that was trained with softmax: a pretrained model needs "
            "training after this conversion. kattn.Refined() needs none.",
            stacklevel=2,
        )
    return model


def restore(model: Model) -> Model:
    """Give a converted model back the attention it had, in place."""
    for layer in find_layers(model):
        layer.detach()
    _settle(model)
    return model


def layer_status(model: nn.Module) -> list[LayerStatus]:
    """Each attention layer's path, its method, and why it kept exact attention if it did."""
    return [layer.status() for layer in find_layers(model)]


def find_layers(model: nn.Module) -> list[Layer]:
    return layers_of(model, KINDS)


def mechanism_of(layer: Layer) -> Mechanism | None:
    return layer.mechanism


def require_layers(model: nn.Module) -> list[Layer]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch model, not {type(model).__name__}")
    layers = find_layers(model)
    if not layers:
        raise ValueError(f"{type(model).__name__} has {NONE_FOUND}")
    return layers


def require_change(model: nn.Module, plan: list[LayerStatus]) -> None:
    if all(status.reason for status in plan):
        reasons = "; ".join(dict.fromkeys(str(status.reason) for status in plan))
        raise ValueError(f"no layer of {type(model).__name__} would change: {reasons}")


def make_plan(layers: list[Layer], choice: Choice) -> list[LayerStatus]:
    plan = []
    for layer, method in zip(layers, _choose(layers, choice)):
        reason = "no pattern matches it" if method is None else layer.exact_reason(method)
        plan.append(LayerStatus(layer.path, Exact() if reason or method is None else method, reason))
    return plan


def install(model: nn.Module, plan: list[LayerStatus]) -> None:
    """Convert by `plan`, which has an entry for each of `find_layers`, in order."""
    for draw, (layer, status) in enumerate(zip(find_layers(model), plan, strict=True)):
        layer.attach(status.method, status.reason, draw)
    _settle(model)


def _settle(model: nn.Module) -> None:
    for kind in KINDS:
        kind.settle(model)


def _choose(layers: list[Layer], choice: Choice) -> list[Method | None]:
    """The method that is asked for each layer."""
    by_pattern: Any = choice if isinstance(choice, Mapping) and "name" not in choice else {"*": choice}
    methods = {pattern: parse_method(method) for pattern, method in by_pattern.items()}
    for pattern in methods:
        if not any(_matches(layer.path, pattern) for layer in layers):
            raise ValueError(f"{pattern!r} matches no attention layer; their paths look like {layers[0].path!r}")
    return [next((m for pattern, m in methods.items() if _matches(layer.path, pattern)), None) for layer in layers]


def _matches(path: str, pattern: str) -> bool:
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")
