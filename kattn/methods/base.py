"""What a method is, and what it is asked to compute."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kattn import backends
from kattn.backends.index import CLUSTER, Index
from kattn.methods.state import CausalState
from kattn.ops.ranks import Group
from kattn.runtime import wide, widen

Heads = tuple[int, int]
"""How many query heads, and how many key heads."""


@dataclass
class Usage:
    """Counts of how `Refined` did its work, added to by every call that is given it. Each head counts apart."""

    queries: int = 0
    exact_queries: int = 0  # those that saw no landmark
    keys: int = 0  # exact keys and landmarks attended to, over all queries
    visible_keys: int = 0  # what exact attention would have attended to

    def add_exact(self, queries: int, keys: int) -> None:
        self.add_counts(queries, queries, keys, keys)

    def add_counts(self, queries: int, exact_queries: int, keys: int, visible_keys: int) -> None:
        self.queries += queries
        self.exact_queries += exact_queries
        self.keys += keys
        self.visible_keys += visible_keys

    def add(self, counts: Tensor, near_keys: int, far: Index | None) -> None:
        """For queries that saw `near_keys` in all, and each its count of the clusters of `far`."""
        self.add_exact(counts.numel(), near_keys)
        if far is not None:
            routed = counts[counts < far.landmarks.length].double()
            self.exact_queries -= len(routed)
            self.keys += (counts.numel() - len(routed)) * far.members.length
            self.keys += int(routed.sum()) * CLUSTER + len(routed) * far.landmarks.length
            self.visible_keys += counts.numel() * far.members.length

    @property
    def exact_share(self) -> float:
        return self.exact_queries / self.queries if self.queries else 1.0

    @property
    def key_share(self) -> float:
        return self.keys / self.visible_keys if self.visible_keys else 1.0


class Padding(NamedTuple):
    """Masks [B, L], each None where it would be all true."""

    keys: Tensor | None = None
    queries: Tensor | None = None  # those whose output is wanted
    pooled: Tensor | None = None  # the queries that may shape a landmark or a statistic


class Extras(NamedTuple):
    """Options of `kattn.attention` that only some methods take."""

    projections: Tensor | None = None
    state: CausalState | None = None
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    usage: Usage | None = None
    group: Group = None


_NO_PADDING, _NO_EXTRAS = Padding(), Extras()


@dataclass(frozen=True)
class Call:
    """Checked, non-empty arguments. Padded slots hold harmless numbers, which must get a weight of zero."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    is_causal: bool = False
    padding: Padding = _NO_PADDING
    extras: Extras = _NO_EXTRAS

    def on(self, query: Tensor, key: Tensor, value: Tensor, padding: Padding = _NO_PADDING) -> "Call":
        """The same options for other tokens."""
        return Call(query, key, value, self.scale, self.is_causal, padding, self.extras)

    def with_extras(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, extras=self.extras._replace(**changes))

    def by_query_head(self, x: Tensor) -> Tensor:
        copies = self.query.shape[1] // x.shape[1]
        return x if copies == 1 else x.repeat_interleave(copies, 1)

    def given_projections(self, *shape: int) -> Tensor:
        given = self.extras.projections
        assert given is not None
        if given.shape != shape:
            raise ValueError(f"projections must have shape {list(shape)}, not {list(given.shape)}")
        # A copy, because DDP rewrites buffers in place between a forward pass and its backward pass.
        is_buffer = torch.is_grad_enabled() and not given.requires_grad
        return given.to(self.key.device, wide(self.key.dtype), copy=is_buffer)

    def widened(self) -> "Call":
        """In fp32 or wider, except on a GPU, whose kernels accumulate in fp32 themselves."""
        if self.query.is_cuda or backends.current() == "triton":
            return self
        return dataclasses.replace(self, query=widen(self.query), key=widen(self.key), value=widen(self.value))


@dataclass(frozen=True)
class Method(ABC):
    """A way to compute attention: a small, frozen, validated value. `str` gives its command-line spelling."""

    name: ClassVar[str]
    size: ClassVar[str] = ""  # the option that trades time for error
    needs_training: ClassVar[bool] = False  # whether it ruins a model that was trained with softmax
    is_exact: ClassVar[bool] = False  # whether it forms the weights, and so takes an `attn_mask`
    keeps_state: ClassVar[bool] = False  # whether a `CausalState` that drops keys carries it from call to call
    keeps_keys: ClassVar[bool] = False  # whether one that holds every key does, which can be rewound

    @abstractmethod
    def compute(self, call: Call) -> Tensor:
        """[B, H, Lq, Dv]"""

    @property
    def learns(self) -> bool:
        """Whether what it draws is a starting point for training."""
        return False

    @property
    def pools_queries(self) -> bool:
        """Whether one bad query would reach the others' outputs."""
        return False

    @property
    def takes_projections(self) -> bool:
        return self.learns

    @property
    def chooses(self) -> bool:
        """Whether its work depends on the data, so that a graph must hold it as one node."""
        return self.keeps_keys or self.pools_queries

    @property
    def reach(self) -> int:
        """If it drops or summarises keys: how many of the nearest it still sees exactly."""
        return 0

    @property
    def rewinds(self) -> bool:
        """Whether its state can be cropped, if only by a few tokens."""
        return self.keeps_keys

    def reseeded(self, step: int) -> "Method":
        """Another draw of a method whose error is worth averaging over seeds."""
        return self

    def learning(self) -> "Method":
        """The form of the method that `kattn.distill` trains."""
        return self

    def start_learning(self, table: Tensor, call: Call) -> None:
        """If it learns: fit what it drew, in place, to the activations of one unpadded row."""
        raise NotImplementedError(f"{self} learns nothing")

    @property
    def splits(self) -> bool:
        """Whether it can run on a sequence that is split across ranks."""
        return False

    def refusal(self, *, is_causal: bool) -> str | None:
        """Why the method cannot do this, and what can."""
        return None

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        """Why the method leaves every such call to exact attention."""
        return None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        """Whether calls of this size, dtype and device are left to exact attention."""
        return False

    def plain_length(self, query: Tensor) -> int:
        """Up to how many positions an ordinary cache serves a causal call as well, and decoding is plain attention."""
        return 0

    def approximating(self, device: torch.device) -> "Method":
        """What to measure on `device`: the method, less any rule that leaves that whole device to exact attention."""
        return self

    def paying_from(self, length: int) -> "Method":
        """What to use, where `approximating` was measured to pay from `length` on."""
        return self

    def draw(self, dim: int, index: int = 0, heads: Heads = (1, 1)) -> Tensor | None:
        """The method's `index`-th set of random projections, if it uses any."""
        return None

    def __str__(self) -> str:
        changed = [
            f"{field.name}={spelled(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return ":".join([self.name, ",".join(changed)]) if changed else self.name

    def _require(self, check: Callable[..., None], option: str, *limits: Any) -> None:
        """Apply one of `kattn.checks` to an option."""
        value = getattr(self, option)
        check(f"{self.name}: {option}", value, *limits)
        if isinstance(value, np.generic):  # options are saved as JSON
            object.__setattr__(self, option, value.item())


def spelled(option: Any) -> str:
    """An option's value in a spelling. A method or a tuple goes in brackets, which hide its commas."""
    if isinstance(option, tuple):
        return f"({','.join(map(str, option))})"
    return f"({option})" if isinstance(option, Method) else str(option)
