"""Copies of a model to measure on, so that the user's own is never touched."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from kattn.conversion.plan import find_layers, install, make_plan, restore
from kattn.methods.exact import Exact
from kattn.nn.attention import Attention
from kattn.nn.mechanism import Mechanism


def twin(model: nn.Module) -> Any:
    """A copy in eval mode that shares the model's tensors."""
    return copy.deepcopy(model, {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}).eval()


def exact_twin(model: nn.Module) -> Any:
    """A twin with no approximation in it: a transformers model as it came, `kattn.Attention` layers on Exact."""
    model = restore(twin(model))
    for layer in find_layers(model):
        if isinstance(layer.module, Attention):
            layer.module.mechanism = Mechanism(Exact(), layer.dim, layer.heads)
    return model


def observed_twin(model: nn.Module, observer: Callable[..., Tensor]) -> Any:
    """A twin with exact attention that calls `observer(layer, query, key, value, options, exact)` in each layer."""
    model = twin(model)
    install(model, make_plan(find_layers(model), Exact()))
    for layer in find_layers(model):
        mechanism: Any = layer.mechanism
        mechanism.observer, mechanism.separate = functools.partial(observer, layer), True
    return model


def as_batch(model: nn.Module, inputs: Any) -> dict[str, Any]:
    """A model's keyword arguments, on its device. A lone tensor is its first argument."""
    if isinstance(inputs, Tensor):
        inputs = {getattr(model, "main_input_name", ""): inputs}
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a tensor or a tokenizer's or processor's output, not {type(inputs).__name__}")
    if not any(isinstance(x, Tensor) and x.numel() for x in inputs.values()):
        raise ValueError("inputs hold no tensor with anything in it; a tokenizer needs return_tensors='pt'")
    weight = next(model.parameters(), None)
    if weight is None:
        return dict(inputs)
    return {
        name: x.to(weight.device, weight.dtype if x.is_floating_point() else None) if isinstance(x, Tensor) else x
        for name, x in inputs.items()
    }


def call(model: nn.Module, batch: dict[str, Any]) -> Any:
    if "" in batch:
        return model(batch[""])
    first = next(iter(inspect.signature(model.forward).parameters.values()), None)
    is_needed = first is not None and first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty
    # sentence-transformers takes a tokenizer's output whole, and adds to it.
    is_whole = is_needed and first is not None and first.name not in batch and "input_ids" in batch
    return model(dict(batch)) if is_whole else model(**batch)
