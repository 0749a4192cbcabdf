"""What transformers asks of a mask, kept as a description instead of an L × L tensor."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils


@dataclass
class Pattern:
    """A mask function, taken apart."""

    is_causal: bool = False
    before: int | None = None  # a sliding window's reach
    after: int | None = None
    segment_ids: Tensor | None = None
    understood: bool = True

    def add(self, function: Callable[..., Any]) -> None:
        """Narrow by one of transformers' own functions. Anything else leaves the pattern not understood."""
        own = getattr(function, "__module__", None) == masking_utils.__name__
        maker = function.__qualname__.partition(".")[0] if own else None
        if maker == "causal_mask_function":
            self.is_causal = True
        elif maker != "bidirectional_mask_function":
            self._add_closure(maker, list(inspect.getclosurevars(function).nonlocals.values()) if own else [])

    def _add_closure(self, maker: str | None, held: list[Any]) -> None:
        if maker == "and_masks" and len(held) == 1:
            for part in held[0]:
                self.add(part)
        elif maker == "remap_positions_for_packed_sequence":  # within a document it only shifts both positions
            for part in filter(callable, held):
                self.add(part)
        elif maker == "packed_sequence_mask_function" and len(held) == 1 and self.segment_ids is None:
            self.segment_ids = held[0]
        elif maker == "sliding_window_overlay" and len(held) == 1 and self.before is None:
            self.before = held[0] - 1
        elif maker == "sliding_window_bidirectional_overlay" and len(held) == 1 and self.before is None:
            self.before = self.after = held[0]
        else:
            self.understood = False


class Mask:
    """The arguments of one call to the mask interface. Layers that need the dense mask build it, once for all."""

    ndim = 4  # so that `generate`, which prepares masks for static caches, hands it on untouched

    def __init__(self, arguments: dict[str, Any]) -> None:
        offset = arguments.get("q_offset", 0)
        # A static cache advances its offset in place.
        self.arguments = {**arguments, "q_offset": offset.clone() if isinstance(offset, Tensor) else offset}
        self.pattern = Pattern()
        self.pattern.add(arguments["mask_function"])
        self._dense: dict[str, Tensor | None] = {}
        self._separated = False

    def contiguous(self) -> Self:
        return self

    def dense(self, implementation: str) -> Tensor | None:
        if implementation not in self._dense:
            self._dense[implementation] = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation](**self.arguments)
        return self._dense[implementation]

    def key_mask(self, keys: int) -> Tensor | None:
        padding, start = self.arguments.get("attention_mask"), self.arguments.get("kv_offset", 0)
        if padding is None:
            return None
        missing = start + keys - padding.shape[1]
        return (F.pad(padding, (0, missing)) if missing > 0 else padding)[:, start : start + keys]

    def first_query(self) -> int | Tensor:
        """The index, among the keys, of the first query."""
        return self.arguments["q_offset"] - self.arguments.get("kv_offset", 0)

    def separate_documents(self, position_ids: Tensor | None, boundaries: Tensor | None) -> None:
        """Honour packing that transformers' masks overlook: with a cache on, in some encoders, or as `cu_seq_lens`."""
        batch, length = self.arguments["batch_size"], self.arguments["q_length"]
        if self._separated or self.pattern.segment_ids is not None or not 1 < length == self.arguments["kv_length"]:
            return
        self._separated = True
        if boundaries is not None:
            tokens = torch.arange(batch * length, device=boundaries.device, dtype=boundaries.dtype)
            ids = torch.bucketize(tokens, boundaries, right=True).view(batch, length)
        elif position_ids is not None and position_ids.shape[1:] == (length,) and self.key_mask(length) is None:
            restarts = position_ids.diff() <= 0
            restarts &= ~restarts.all(1, keepdim=True)  # positions that never advance hide the order, and pack nothing
            ids = F.pad(restarts, (1, 0)).cumsum(1).expand(batch, length)
        else:
            return
        if (ids[:, 0] != ids[:, -1]).any():
            self.pattern.segment_ids = ids = ids.to(self.arguments["device"])
            function = masking_utils.and_masks(
                self.arguments["mask_function"], masking_utils.packed_sequence_mask_function(ids)
            )
            self.arguments |= {
                "mask_function": function,
                "allow_is_causal_skip": False,
                "allow_is_bidirectional_skip": False,
            }


def describe_mask(**arguments: Any) -> Mask:
    """The mask interface."""
    given = arguments.get("attention_mask")
    return given if isinstance(given, Mask) else Mask(arguments)
