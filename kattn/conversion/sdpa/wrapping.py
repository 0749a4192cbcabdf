"""Making a module's methods intercept, by giving it a subclass of its class, as torch's parametrizations do.

Unlike hooks or a bound `forward`, that survives copies and replicas, exceptions, direct calls and torch.compile.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kattn.backends.numba import SHORT
from kattn.conversion.sdpa.interception import UNMET, Interception, Router, enclosing, intercepted
from kattn.conversion.sdpa.multihead import NESTED
from kattn.conversion.sdpa.sequences import is_beside, tensors_in
from kattn.methods.base import Method
from kattn.methods.graphs import is_exact_up_to
from kattn.runtime import in_graph

FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
"""In inference these skip Python, and SDPA with it, unless a mode is on."""

_WRAPPED = "_kattn_wrapped"


def wrap(module: nn.Module, methods: tuple[str, ...]) -> None:
    unwrap(module)
    # accelerate and diffusers hook a module by giving it a `forward` of its own, which holds the class's old one.
    outer = ("_call_impl",) if "forward" in vars(module) else ()
    kind: Any = type(module)
    module.__class__ = _subclass(kind, (*methods, *outer), next(module.parameters(), None) is not None)


def unwrap(module: nn.Module) -> None:
    if _WRAPPED in vars(type(module)):
        module.__class__ = type(module).__bases__[0]


def router_of(module: nn.Module) -> Router | None:
    router = module._modules.get("kattn", module.__dict__.get("kattn"))
    return router if isinstance(router, Router) else None


@functools.cache
def _subclass(base: Any, methods: tuple[str, ...], has_weights: bool) -> Any:
    def reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
        return _blank, (base, methods, has_weights), module.__getstate__()

    members = {name: _intercepting(base, name, has_weights) for name in methods}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (base,), {**members, **names, "__reduce_ex__": reduce, _WRAPPED: True})


def _blank(*recipe: Any) -> Any:
    return object.__new__(_subclass(*recipe))


def _intercepting(base: Any, name: str, has_weights: bool) -> Callable[..., Any]:
    method, is_entry = getattr(base, name), name in ("forward", "_call_impl")
    parameters = list(inspect.signature(base.forward if is_entry else method).parameters)[1:]
    beside = tuple(name for name in parameters if is_beside(name))
    is_fused = name == "forward" and any(method is kind.forward for kind in FUSED)

    @functools.wraps(method)
    def run(module: Any, *args: Any, **kwargs: Any) -> Any:
        router, outer = router_of(module), enclosing()
        if outer is not None and router is not None and outer.router is router:
            return method(module, *args, **kwargs)
        named = [*zip(parameters, args), *[("", x) for x in args[len(parameters) :]], *kwargs.items()]
        sequences = tensors_in([x for name, x in named if name not in beside])
        if is_fused and outer is None and _stays_fused(module, named[0][1] if named else None, sequences):
            return method(module, *args, **kwargs)
        if len(sequences) > 2 and not (has_weights and is_entry):  # queries, keys and values that another projected
            sequences = [] if outer is None else outer.sequences
        elif router is not None and not in_graph():  # a decoder may keep its encoder's output on the layer
            sequences += [x for name, x in vars(module).items() if type(x) is Tensor and not is_beside(name)]
        mode = Interception(router, sequences)
        result = intercepted(mode, method, (module, *args), kwargs)
        if router is not None and not in_graph() and not router.was_called:
            if mode.calls:
                router.was_called, router.obstacle = True, None if router.obstacle == UNMET else router.obstacle
            elif is_entry:
                router.note(UNMET)
        return result

    return run


def _stays_fused(module: Any, first: Any, sequences: list[Tensor]) -> bool:
    """Whether no attention inside would be approximated, so that torch may take its fast path."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or not isinstance(first, Tensor):
        return False
    layers = module.layers if isinstance(module, nn.TransformerEncoder) else [module]
    attentions = [getattr(layer, "self_attn", layer) for layer in layers]
    routers = [router for router in map(router_of, attentions) if router is not None]
    dim = 1 if first.ndim == 3 and getattr(attentions[0], "batch_first", False) else 0
    if first.is_nested:
        length = max([len(row) for row in first.unbind()])
    else:
        length = max([x.shape[dim] for x in sequences if x.ndim == first.ndim], default=0)
    is_plain = _is_plain if torch.compiler.is_compiling() else _remembered
    for router in routers:
        if router.observer is not None or not is_plain(router.method, length, first.device, torch.is_grad_enabled()):
            if not first.is_nested:
                return False
            router.note(NESTED)
    return True


def _is_plain(method: Method, length: int, device: torch.device, _: bool) -> bool:
    """The last argument, whether gradients are on, is something that a method's answer may depend on."""
    if method.is_exact:
        return length <= SHORT
    return all([is_exact_up_to(method, length, device, is_causal=causal) for causal in (False, True)])


_remembered = functools.lru_cache(4096)(_is_plain)
