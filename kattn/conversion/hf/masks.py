"""What transformers asks of a mask, kept as a description instead of an L × L tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from kattn.runtime import eager, in_graph

_NEVER_SKIPPED = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_PLAIN = ("causal_mask_function", "bidirectional_mask_function")


def _maker_of(function: Callable[..., Any]) -> str | None:
    return _maker(function.__code__) if isinstance(function, FunctionType) else None


@torch.compiler.assume_constant_result
def _maker(code: Any) -> str | None:
    """The function of transformers' masking that is, or made, the one with this code."""
    return code.co_qualname.partition(".")[0] if code.co_filename == masking_utils.__file__ else None


@dataclass
class Pattern:
    """A mask function, taken apart."""

    is_causal: bool = False
    before: int | None = None  # a sliding window's reach
    after: int | None = None
    segment_ids: Tensor | None = None
    understood: bool = True
    sees_ahead: Tensor | None = None  # if it was probed and not read: whether that missed an overlay

    @property
    def is_empty(self) -> bool:
        return self.understood and not self.is_causal and self.before is None and self.segment_ids is None

    def add(self, function: Callable[..., Any]) -> None:
        """Narrow by one of transformers' own functions. Anything else leaves the pattern not understood."""
        maker = _maker_of(function)
        if maker == "causal_mask_function":
            self.is_causal = True
        elif maker != "bidirectional_mask_function":
            self._add_closure(maker, [cell.cell_contents for cell in function.__closure__ or ()] if maker else [])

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


def _probed(arguments: dict[str, Any]) -> Pattern:
    """torch.compile cannot look into a closure. With no window and no overlay, one can only be causal and packed."""
    function, length, device = arguments["mask_function"], arguments["q_length"], arguments.get("device")
    is_packed = (
        _maker_of(function) in ("and_masks", "remap_positions_for_packed_sequence")
        and arguments.get("use_vmap") is False
        and not any([name in arguments for name in ("local_size", "allow_is_bidirectional_skip")])
        and arguments.get("attention_mask") is None
        and length == arguments["kv_length"]
    )
    if not is_packed:
        return Pattern(understood=False)
    rows, places = torch.arange(arguments["batch_size"], device=device)[:, None], torch.arange(length, device=device)
    follows = function(rows, rows.new_zeros(()), places[None], (places - 1).clamp(min=0)[None])
    sees_ahead = function(rows, rows.new_zeros(()), places[None, :-1], places[None, 1:]).any()
    ids = (~follows).cumsum(1).expand(arguments["batch_size"], length)
    return Pattern(is_causal=True, segment_ids=ids, sees_ahead=sees_ahead)


class Mask:
    """The arguments of one call to the mask interface. Layers that need the dense mask build it, once for all.

    To a model that computes with its mask, it acts as the tensor that the `stock` implementation would have got.
    """

    ndim = 4  # so that `generate`, which prepares masks for static caches, hands it on untouched

    def __init__(self, stock: str, arguments: dict[str, Any]) -> None:
        self.stock = stock
        offset = arguments.get("q_offset", 0)
        # A static cache advances its offset in place.
        self.arguments = {**arguments, "q_offset": offset.clone() if isinstance(offset, Tensor) else offset}
        self.pattern = Pattern()
        if torch.compiler.is_dynamo_compiling() and _maker_of(arguments["mask_function"]) not in _PLAIN:
            self.pattern = _probed(arguments)
        else:
            self.pattern.add(arguments["mask_function"])
        self._dense: dict[str, Tensor | None] = {}
        self._tensor: Tensor | None = None
        self._separated = False
        self._ends_in_real: bool | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.arguments["batch_size"], 1, self.arguments["q_length"], self.arguments["kv_length"]])

    def confirm(self, *, may_have_overlay: bool) -> None:
        """Where a probe is not enough, break the graph and read the mask function after all."""
        if self.pattern.sees_ahead is None:
            return
        if may_have_overlay:
            self._read()
        else:
            torch._assert_async(~self.pattern.sees_ahead, "build a mask with block_sequence_ids outside torch.compile")

    @eager
    def _read(self) -> None:
        self.pattern = Pattern()
        self.pattern.add(self.arguments["mask_function"])

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> Self | Tensor:
        """A change of device is left to the layer that builds the dense mask."""
        changes_dtype = any(isinstance(x, torch.dtype | Tensor) for x in (*args, *kwargs.values()))
        return self.tensor().to(*args, **kwargs) if changes_dtype else self

    def tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self.part(self.stock, slice(0, self.shape[2]), slice(0, self.shape[3]))
        return self._tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def describes(self, batch: int, queries: int, keys: int) -> bool:
        """Whether the pattern and the padding are the whole mask of such a call."""
        if self.pattern.is_empty:  # the same for every query
            return self.arguments.get("attention_mask") is None or (self.shape[0], self.shape[3]) == (batch, keys)
        return self.pattern.understood and self.shape == (batch, 1, queries, keys)

    def is_skipped(self) -> bool:
        """Whether SDPA would get None instead. Only a mask that might be is built to find out."""
        pattern, padding = self.pattern, self.key_mask(self.shape[3])
        is_plain = pattern.understood and pattern.before is None and pattern.segment_ids is None
        return is_plain and (padding is None or (not in_graph() and bool(padding.all()))) and self.dense("sdpa") is None

    def part(self, implementation: str, queries: slice, keys: slice) -> Tensor:
        """A block of the dense mask."""
        block = {
            "q_length": queries.stop - queries.start,
            "q_offset": self.arguments["q_offset"] + queries.start,
            "kv_length": keys.stop - keys.start,
            "kv_offset": self.arguments.get("kv_offset", 0) + keys.start,
        }
        return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation](**self.arguments | block | _NEVER_SKIPPED)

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

    def ends_in_real_tokens(self) -> bool:
        """Whether each row is one document whose last key is no padding. It is found once, as every layer asks."""
        if self._ends_in_real is None:
            padding = self.key_mask(self.shape[3])
            self._ends_in_real = self.pattern.segment_ids is None and (padding is None or bool(padding[:, -1].all()))
        return self._ends_in_real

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
            ids = _documents(position_ids).expand(batch, length)
        else:
            return
        if in_graph() or (ids[:, 0] != ids[:, -1]).any():
            self.pattern.segment_ids = ids = ids.to(self.arguments["device"])
            function = masking_utils.and_masks(
                self.arguments["mask_function"], masking_utils.packed_sequence_mask_function(ids)
            )
            self.arguments |= {"mask_function": function, **_NEVER_SKIPPED}


def _documents(position_ids: Tensor) -> Tensor:
    """A row is packed if its positions fall back to their lowest. Repeats and other steps back are not restarts."""
    is_lowest = position_ids == position_ids.amin(1, keepdim=True)
    is_packed = (is_lowest[:, 1:] & ~is_lowest[:, :-1]).any(1, keepdim=True)
    return (is_lowest & is_packed).cumsum(1)


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.tensor(), name)(*args)


# Python looks operators up on the class, past `__getattr__`.
for _name in ("add", "sub", "mul", "truediv", "and", "or", "xor"):
    for _side in ("", "r"):
        setattr(Mask, f"__{_side}{_name}__", _on_tensor(f"__{_side}{_name}__"))
for _name in ("getitem", "invert", "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Mask, f"__{_name}__", _on_tensor(f"__{_name}__"))


def describe_mask(stock: str, /, **arguments: Any) -> Mask:
    """The mask interface."""
    given = arguments.get("attention_mask")
    return given if isinstance(given, Mask) else Mask(stock, arguments)
