"""Catching the SDPA calls of one module, in one thread, while one of its methods runs."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from kattn.conversion.layers import Layer
from kattn.conversion.sdpa import multihead
from kattn.conversion.sdpa.sequences import has_two
from kattn.methods.base import Method
from kattn.methods.sdpa import DENSE, Arguments, is_left_alone, through
from kattn.nn.mechanism import Mechanism
from kattn.runtime import in_graph

UNMET = "it ran without calling scaled_dot_product_attention"


class Router(Mechanism):
    """Sits on a module as `module.kattn`, and answers its calls of SDPA."""

    def __init__(self, layer: Layer, method: Method, reason: str | None, draw: int) -> None:
        super().__init__(method, layer.dim, layer.heads, draw=draw)
        self.heads, self.is_cross, self.reason = layer.heads, layer.is_cross, reason
        self.was_called, self.was_used = False, False
        self.obstacle: str | None = None  # to the latest call that the method could not take

    def answer(self, call: Arguments, sequences: list[Tensor]) -> Tensor:
        if self.observer is None and is_left_alone(call, self.method):
            return call.stock()
        projections, heads = self.projections, (call.query.shape[-3:-2], call.key.shape[-3:-2])
        fits = call.query.shape[-1] == self.dim and (
            not self.method.learns or heads == ((self.heads[0],), (self.heads[1],))
        )
        if self.method.learns and not fits:
            raise ValueError(
                f"{self.method} was sized for {self.heads} heads of {self.dim}, but got queries of "
                f"{list(call.query.shape)}; give the module num_heads and head_dim attributes before converting it"
            )
        out, obstacle = through(
            call,
            self.method,
            is_cross=self.is_cross or has_two(sequences, call.query.shape[-2]),
            projections=projections if fits else None,  # type: ignore[arg-type]
            run=None if self.observer is None else self._observed,
        )
        self.note(obstacle)
        return out

    def note(self, obstacle: str | None) -> None:
        """Keep what became of a call, for `layer_status`."""
        if in_graph() or self.method.is_exact:
            return
        self.was_used, self.obstacle = self.was_used or obstacle is None, obstacle
        if obstacle in (DENSE, UNMET, multihead.NESTED):
            warnings.warn(f"{self.method.name} ran exact attention in a converted layer: {obstacle}", stacklevel=1)

    def _observed(self, call: Arguments, options: dict[str, Any]) -> Tensor:
        assert self.observer is not None
        if (
            options["query_mask"] is None
            and not options["independent_queries"]
            and call.query.shape[2] == call.key.shape[2]
        ):
            options = options | {"query_mask": options["key_mask"]}  # errors are measured on real tokens alone
        return self.observer(*call[:3], options, call.stock)


class Interception(TorchFunctionMode):
    """With no router it only carries a module's inputs to those inside, and keeps torch off its fused layers."""

    def __init__(self, router: Router | None, sequences: list[Tensor]) -> None:
        self.router, self.sequences = router, sequences
        self.calls: list[Arguments | None] = []
        self.keeps_calls = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention and self.router is not None and not _is_from_kattn():
            call = Arguments(*args, **(kwargs or {}))
            self.calls.append(call if self.keeps_calls else None)
            return self.router.answer(call, self.sequences)
        if function is F.multi_head_attention_forward and self.router is not None:
            self.calls.append(None)
            inner = Interception(self.router, self.sequences)
            inner.keeps_calls = True
            return multihead.attend(inner, args, kwargs or {})
        if function is Tensor.unflatten:  # torch.compile cannot follow the method's own code
            return args[0].unflatten(*args[1:], **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _is_from_kattn() -> bool:
    """kattn's own layers and functions, inside a converted module, keep the method that they were given."""
    return not torch.compiler.is_compiling() and sys._getframe(2).f_globals.get("__name__", "").startswith("kattn.")


def enclosing() -> Interception | None:
    mode = _get_current_function_mode()
    return mode if isinstance(mode, Interception) else None


def intercepted(mode: Interception, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        # Inside a checkpoint it would refuse to enter a mode, though this one is always left again.
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            _under, mode, function, args, kwargs
        )
    return _under(mode, function, args, kwargs)


def _under(mode: Interception, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """An enclosing module stands aside, or it would catch the exact attention that this one falls back on."""
    if enclosing() is None:
        with mode:
            return function(*args, **kwargs)
    with _pop_mode_temporarily(), mode:
        return function(*args, **kwargs)
