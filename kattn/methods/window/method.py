"""Attention to the nearest keys alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.checks import require_integer
from kattn.methods.base import Call, Method
from kattn.methods.nearby import NO_NEAREST, attend_band, band_of
from kattn.methods.state import REWIND, CausalState
from kattn.methods.window import ring
from kattn.runtime import eager


@dataclass(frozen=True)
class Window(Method):
    """Xiao et al. 2023, "Efficient Streaming Language Models with Attention Sinks". Farther keys are forgotten.

    Args:
        keys: How many of the nearest a query sees. When causal, it sees the first four as well.
    """

    keys: int = 1024

    name = "window"
    size = "keys"
    needs_training = keeps_state = True

    def __post_init__(self) -> None:
        self._require(require_integer, "keys", 1, 2**30)

    @property
    def reach(self) -> int:
        return self.keys

    @property
    def rewinds(self) -> bool:
        return True

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        return NO_NEAREST if independent_queries else None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        return key.shape[2] <= self.keys

    def plain_length(self, query: Tensor) -> int:
        return self.keys

    def compute(self, call: Call) -> Tensor:
        if call.extras.state is not None:
            return self._continued(call, call.extras.state)
        return self._attend(call.widened())

    def _attend(self, call: Call) -> Tensor:
        return attend_band(call, band_of(call, self.keys), self.keys)[0]

    @eager
    def _continued(self, call: Call, state: CausalState) -> Tensor:
        state.check(call.query, call.key, call.value)
        before = state.tokens
        state.note(call.key, call.padding.keys)
        state.floor = max(state.floor, state.length - REWIND)
        if ring.can_step(call, state, self.keys):
            return ring.step(call, state, self.keys)
        before = call.key.new_zeros(len(call.key), 1, dtype=torch.long) if before is None else before
        whole = ring.after_held(call, state, before, self.keys)
        ring.write(call, state, before, self.keys)
        return self._attend(whole.widened())
