"""An attention layer, as conversion sees it. Each framework has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from kattn.methods.base import Heads, Method
from kattn.methods.exact import Exact
from kattn.methods.graphs import is_exact_up_to
from kattn.nn.mechanism import Mechanism

NOT_CONVERTED = "not converted"
ENDLESS = 2**40


class LayerStatus(NamedTuple):
    path: str
    method: Method
    reason: str | None  # why it keeps exact attention


@dataclass(frozen=True)
class Layer(ABC):
    path: str
    module: Any
    dim: int
    heads: Heads
    is_causal: bool = False
    is_cross: bool = False
    obstacle: str | None = None  # to every approximation
    barrier: str | None = None  # to anything but the model's own code
    skips_work: bool = False  # whether kattn's exact attention leaves out masked keys that the model's own computes
    longest: int | None = None  # the most tokens that the model can give it

    @classmethod
    @abstractmethod
    def describe(cls, path: str, modules: dict[str, nn.Module]) -> Self | None:
        """The layer at `path`, if that module is one of this kind."""

    @property
    @abstractmethod
    def mechanism(self) -> Mechanism | None:
        """What its attention runs through now."""

    @abstractmethod
    def attach(self, method: Method, reason: str | None, draw: int) -> None:
        """Give it `method`. If it has that method already, it keeps its projections, which may have been learned."""

    @abstractmethod
    def detach(self) -> None:
        """Undo `attach`."""

    @classmethod  # noqa: B027
    def settle(cls, model: nn.Module) -> None:
        """After `attach` or `detach`, bring whatever else the framework keeps into line with the layers."""

    @classmethod
    def saved_plan(cls, model: nn.Module) -> dict[str, tuple[Method, str | None]]:
        """By path, the methods and reasons that came with a model which was loaded on exact attention."""
        return {}

    @property
    def device(self) -> torch.device | str:
        return next((p.device for p in self.module.parameters() if not p.is_meta), "cpu")

    def status(self) -> LayerStatus:
        if (mechanism := self.mechanism) is None:
            return LayerStatus(self.path, Exact(), NOT_CONVERTED)
        return LayerStatus(self.path, mechanism.method, getattr(mechanism, "reason", None))

    def idle_reason(self, method: Method) -> str | None:
        """Why `method`, though attached, approximates none of this layer's calls."""
        device = torch.device(self.device)
        if is_exact_up_to(method, ENDLESS, device, is_causal=self.is_causal):
            hint = ", until kattn.calibrate has timed it there" * (device.type == "cuda")
            return f"{method} runs exact attention on {device.type}{hint}"
        if self.longest and is_exact_up_to(method, self.longest, device, is_causal=self.is_causal):
            return f"the model's {self.longest:,} positions are too few for {method} to approximate"
        return None

    def exact_reason(self, method: Method) -> str | None:
        """Why `method` cannot run in this layer."""
        if self.barrier or method.is_exact:
            return self.barrier
        return (
            self.obstacle
            or method.refusal(is_causal=self.is_causal)
            or method.exact_reason(independent_queries=self.is_cross)
        )


def ancestors(path: str, modules: dict[str, nn.Module]) -> list[nn.Module]:
    """The modules around the one at `path`, nearest first."""
    parts = path.split(".") if path else []
    return [modules[".".join(parts[:n])] for n in reversed(range(len(parts)))]


def setting(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except RuntimeError:  # a config's answer where the setting varies by layer
        return None


def first_size(owners: tuple[Any, ...], names: tuple[str, ...]) -> int | None:
    found = (setting(owner, name) for owner in owners for name in names)
    return next((size for size in found if isinstance(size, int)), None)


def layers_of(model: nn.Module, kinds: Iterable[type[Layer]]) -> list[Layer]:
    """In the order of the model's modules. The first kind that knows a module takes it."""
    modules = dict(model.named_modules())
    found = (next(filter(None, (kind.describe(path, modules) for kind in kinds)), None) for path in modules)
    return [layer for layer in found if layer is not None]
