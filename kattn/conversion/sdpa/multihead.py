"""`nn.MultiheadAttention`, whose function hides its SDPA call from a mode and by default makes none."""

import functools
import inspect
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kattn.methods.sdpa import Arguments
from kattn.runtime import in_graph

NESTED = "it was given nested tensors; convert the whole nn.TransformerEncoder"

_STOCK: Any = F.multi_head_attention_forward
_NAMES = tuple(inspect.signature(_STOCK).parameters)


def _check_padding(*arguments: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():  # which cannot follow the check's message
        vars(F)["_check_key_padding_mask"](*arguments)


# torch's own code, less the first step, which would hand the whole call back to the mode.
_CHANGED = {"has_torch_function": lambda _: False, "_check_key_padding_mask": _check_padding}
_OPENED = FunctionType(_STOCK.__code__, vars(F) | _CHANGED, _STOCK.__name__, _STOCK.__defaults__)


def attend(mode: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """`multi_head_attention_forward` under `mode`. Weights are exact attention's, and formed only if they are read."""
    named = {**dict(zip(_NAMES, args)), **kwargs}
    needs_weights = named.get("need_weights", True)
    with mode:
        out, _ = _OPENED(**{**named, "need_weights": False})
    if not needs_weights:
        return out, None
    call, is_averaged = mode.calls[0], named.get("average_attn_weights", True)
    is_batched = named["query"].ndim == 3
    if in_graph():  # which drops them if nothing reads them
        return out, _weights(call, is_averaged, is_batched)
    shape = (*call.query.shape[not is_batched : 1], *call.query.shape[1 + is_averaged : 3], call.key.shape[2])
    form = torch.set_grad_enabled(torch.is_grad_enabled())(functools.partial(_weights, call, is_averaged, is_batched))
    return out, _Deferred.of(form, out.new_zeros(()).expand(shape))


def _weights(call: Arguments, is_averaged: bool, is_batched: bool) -> Tensor:
    logits, mask = call.query @ call.key.mT * call.query.shape[3] ** -0.5, call.attn_mask
    if call.is_causal:
        mask = logits.new_full(logits.shape[2:], -math.inf).triu(1)
    weights = (logits if mask is None else logits + mask).softmax(-1)
    weights = weights.mean(1) if is_averaged else weights
    return weights if is_batched else weights[0]


class _Deferred(Tensor):
    """A tensor that is computed when it is first used. Most callers ask for the weights only by default."""

    form: Callable[[], Tensor]

    @classmethod
    def of(cls, form: Callable[[], Tensor], like: Tensor) -> Tensor:
        deferred = like.as_subclass(cls)
        deferred.form = functools.cache(form)
        return deferred

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.form(), (args, kwargs or {}))
        return function(*args, **kwargs)
