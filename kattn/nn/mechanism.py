"""A method as part of a model: it owns the random projections, and is where measurement looks in."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from kattn.methods.base import Call, Extras, Heads, Method
from kattn.methods.functional import attention
from kattn.methods.state import CausalState

Observer = Callable[[Tensor, Tensor, Tensor, dict[str, Any], Callable[[], Tensor]], Tensor]
"""Gets a layer's query, key, value, options for `kattn.attention` and exact attention; returns the layer's output."""


class Mechanism(nn.Module):
    """Calls `kattn.attention` with one method. Projections stay fp32 whatever the model's dtype.

    They are a buffer, or a parameter if the method learns them.
    """

    def __init__(self, method: Method, dim: int, heads: Heads, *, draw: int = 0, buffer: str = "projections") -> None:
        super().__init__()
        self.method, self.dim, self.buffer = method, dim, buffer
        self.observer: Observer | None = None
        drawn = method.draw(dim, draw, heads)
        if method.learns and drawn is not None:
            self.register_parameter(buffer, nn.Parameter(drawn))
        else:
            self.register_buffer(buffer, drawn)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self.observer is not None:
            return self.observer(query, key, value, options, lambda: attention(query, key, value, "exact", **options))
        return self.compute(query, key, value, **options)

    def compute(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return attention(query, key, value, self.method, projections=getattr(self, self.buffer), **options)

    def decode(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, state: CausalState) -> Tensor:
        """`compute` for one real token of a layer whose earlier ones were checked. Decoding feels every microsecond."""
        if state.method is not self.method or torch.is_autocast_enabled(query.device.type):
            return self.compute(query, key, value, is_causal=True, scale=scale, state=state)
        table = getattr(self, self.buffer) if self.method.takes_projections else None
        call = Call(query, key, value, scale or query.shape[3] ** -0.5, True, extras=Extras(table, state))
        out = self.method.compute(call)
        return out if out.dtype == query.dtype else out.to(query.dtype)

    def set_projections(self, projections: Tensor) -> None:
        current = getattr(self, self.buffer)
        if projections.shape != current.shape:
            raise ValueError(f"projections must have shape {list(current.shape)}, not {list(projections.shape)}")
        projections = projections.to(current.device, torch.float32)
        setattr(self, self.buffer, nn.Parameter(projections) if self.method.learns else projections)

    def extra_repr(self) -> str:
        return str(self.method)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(x: Tensor) -> Tensor:
            result = fn(x)
            return result if result.dtype == x.dtype else x.to(result.device)

        return super()._apply(move_only, recurse)


class Redrawn(Mechanism):
    """Draws new projections every `every` optimizer steps.

    Between an optimizer step and the next forward pass, no backward pass is waiting for the old projections, not
    even to recompute a checkpoint. Each draw follows from the seed and the count, so all ranks and resumed runs agree.
    """

    steps: Tensor

    def __init__(self, method: Method, dim: int, heads: Heads, every: int) -> None:
        if method.learns:
            raise ValueError(f"{method} learns its projections, so they cannot be redrawn; leave redraw_every at 0")
        super().__init__(method, dim, heads)
        self.every = every
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def follow(self, layer: nn.Linear) -> None:
        """Count the next step of the optimizer that updates `layer`. FSDP swaps its weight in the meantime."""
        _watch_optimizers()
        _WAITING[self] = layer

    def step(self) -> None:
        self.steps = self.steps + 1
        draw, rest = divmod(int(self.steps), self.every)
        projections = None if rest else self.method.draw(self.dim, draw)
        if projections is not None:
            self.set_projections(projections)


_WAITING: "weakref.WeakKeyDictionary[Redrawn, nn.Linear]" = weakref.WeakKeyDictionary()


@functools.cache
def _watch_optimizers() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        updated = {id(p) for group in optimizer.param_groups for p in group["params"]} if _WAITING else set()
        for mechanism in [m for m, layer in _WAITING.items() if id(layer.weight) in updated]:
            del _WAITING[mechanism]
            mechanism.step()

    register_optimizer_step_post_hook(after_step)
