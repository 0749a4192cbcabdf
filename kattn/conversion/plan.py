"""`convert` and `restore`."""

import bisect
import logging
import warnings
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from kattn.conversion.kinds import KINDS, NONE_FOUND
from kattn.conversion.layers import ENDLESS, Layer, LayerStatus, layers_of
from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.graphs import is_exact_up_to
from kattn.methods.refined import Refined
from kattn.methods.spelling import MethodLike, parse_method
from kattn.nn.mechanism import Mechanism

Model = TypeVar("Model")
Choice = MethodLike | Mapping[str, MethodLike]
_LOG = logging.getLogger("kattn")


def convert(model: Model, method: Choice | None = None) -> Model:
    """Replace the attention of any module, or of a diffusers pipeline, in place.

    `method` is by default the plan that the model was saved with, or else `Refined()`. A mapping from module path
    patterns to methods chooses by layer: the first pattern that matches a run of whole path components wins, and
    unmatched layers stay exact. Layers that a method cannot express stay exact too; `layer_status` says which and why,
    and the `kattn` logger sums it up. A layer that has its method already keeps what it has learned. If no layer can
    take the method or get faster, this raises and leaves the model as it was.
    """
    whole = as_module(model)
    layers, choice = require_layers(whole), Refined() if method is None else method
    plan = make_plan(layers, choice)
    saved = {} if method is not None else {path: x for kind in KINDS for path, x in kind.saved_plan(whole).items()}
    plan = [LayerStatus(status.path, *saved.get(status.path, status[1:])) for status in plan]
    # Faster exact attention is what Refined is asked for, but no stand-in for a method that is to be trained.
    asked = zip(layers, _choose(layers, choice))
    if not saved and not any(layer.skips_work and wanted and not wanted.needs_training for layer, wanted in asked):
        require_change(model, plan)
    before = [layer.status() for layer in layers]
    install(whole, plan)
    _LOG.info("%s", summary(model))
    if names := sorted({type(s.method).__name__ for s in plan if s.method.needs_training and s not in before}):
        warnings.warn(
            f"{' and '.join(names)} cannot follow attention that was trained with softmax: a pretrained model needs "
            "training after this conversion. kattn.Refined() needs none.",
            stacklevel=2,
        )
    return model


def restore(model: Model) -> Model:
    """Give a converted model back the attention it had, in place."""
    whole = as_module(model)
    for layer in find_layers(whole):
        layer.detach()
    _settle(whole)
    return model


def layer_status(model: Any) -> list[LayerStatus]:
    """Each attention layer's path, the method that it will run, and why that is exact attention if it is."""
    return [_what_runs(layer) for layer in find_layers(as_module(model))]


def _what_runs(layer: Layer) -> LayerStatus:
    status = layer.status()
    reason = None if status.method.is_exact else layer.idle_reason(status.method)
    return LayerStatus(status.path, Exact(), reason) if reason else status


def summary(model: Any) -> str:
    """What will run, in one line."""
    counts: Counter[str] = Counter()
    for layer in find_layers(as_module(model)):
        _, method, reason = _what_runs(layer)
        free = 0 if method.is_exact else _most_exact(layer, method)
        counts[f"exact ({reason})" if reason else f"{method} beyond {free:,} tokens" if free else str(method)] += 1
    parts = (f"{n} {'layer runs' if n == 1 else 'layers run'} {what}" for what, n in counts.items())
    return f"{type(model).__name__}: {'; '.join(parts)}"


def _most_exact(layer: Layer, method: Method) -> int:
    def approximates(length: int) -> bool:
        return not is_exact_up_to(method, length, layer.device, is_causal=layer.is_causal)

    return bisect.bisect_left(range(1, ENDLESS), True, key=approximates)


def as_module(model: Any) -> nn.Module:
    """A pipeline becomes a module that holds its parts under their names."""
    if isinstance(model, nn.Module):
        return model
    parts = getattr(model, "components", None)
    if not isinstance(parts, Mapping):
        raise TypeError(f"expected a torch model or a diffusers pipeline, not {type(model).__name__}")
    return nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, nn.Module)})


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


def require_change(model: Any, plan: list[LayerStatus]) -> None:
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
    for kind in reversed(KINDS):  # transformers' configs record the other kinds too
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
