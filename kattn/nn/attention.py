"""A multi-head attention layer on any method."""

import copy
import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from kattn.methods.spelling import MethodLike, parse_method
from kattn.methods.state import CausalState
from kattn.nn.mechanism import Mechanism, Redrawn
from kattn.nn.positions import convolve, convolve_stretch, rotate, token_positions, tokens_before
from kattn.ops.masks import checked_mask
from kattn.ops.ranks import Group


class Attention(nn.Module):
    """Projections around `kattn.attention`, with the call and parameter names of `nn.MultiheadAttention`.

    Args:
        embed_dim: Width of the queries and the output.
        num_heads: Query heads.
        method: A method, or its spelling.
        num_kv_heads: Key and value heads, if fewer.
        dropout: On the attention weights; see `dropout_p` of `kattn.attention`.
        bias: Whether the projections have biases.
        kdim, vdim: Widths of the key and value inputs, if not `embed_dim`.
        batch_first: Inputs are [B, L, E], or else [L, B, E]. Unlike PyTorch's, true by default.
        rope: Rotate queries and keys by their position (RoPE), at frequencies set by `rope_base`.
        conv_kernel: Taps of Nyströmformer's depthwise convolution on the values, added to self-attention's output.
        conv_input: Convolve the input instead, before the projections and with taps for each channel. A key can
            then be made from one token and its value from the next.
        redraw_every: Draw a Performer's projections anew after this many optimizer steps; 0 for never.
    """

    # Keeps nn.TransformerEncoderLayer off its fused path, which would run exact attention in eval mode.
    _qkv_same_embed_dim = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        method: MethodLike,
        *,
        num_kv_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        rope: bool = False,
        rope_base: float = 10_000.0,
        conv_kernel: int = 0,
        conv_input: bool = False,
        redraw_every: int = 0,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if min(embed_dim, num_heads, num_kv_heads) < 1 or embed_dim % num_heads or num_heads % num_kv_heads:
            raise ValueError(
                f"embed_dim ({embed_dim}) must be a multiple of num_heads ({num_heads}), "
                f"and num_heads of num_kv_heads ({num_kv_heads})"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        if rope and self.head_dim % 2:
            raise ValueError(f"rope needs an even head size, not {self.head_dim}")
        if conv_kernel < 0 or (conv_kernel and conv_kernel % 2 == 0):
            raise ValueError(f"conv_kernel must be odd, or 0 for none, not {conv_kernel}")
        if conv_input and not conv_kernel:
            raise ValueError("conv_input needs a conv_kernel, such as 3")
        if redraw_every < 0 or not 0 <= dropout <= 1:
            raise ValueError(f"redraw_every ({redraw_every}) must be 0 or more, and dropout ({dropout}) from 0 to 1")
        self.dropout, self.batch_first, self.rope_base = dropout, batch_first, rope_base if rope else None

        self.widths = [embed_dim, num_kv_heads * self.head_dim, num_kv_heads * self.head_dim]
        inputs = [embed_dim, kdim or embed_dim, vdim or embed_dim]
        packed = len(set(inputs)) == 1
        self.in_proj_weight = _xavier(sum(self.widths), embed_dim) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else _xavier(*shape) for shape in zip(self.widths, inputs)
        )
        self.in_proj_bias = nn.Parameter(torch.zeros(sum(self.widths))) if bias else None
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias)
        if bias:
            nn.init.zeros_(self.out_proj.bias)
        self.conv_weight, self.conv_input = None, conv_input
        if conv_kernel:
            self.conv_weight = nn.Parameter(
                torch.empty(embed_dim if conv_input else num_heads, conv_kernel).uniform_(-1, 1)
                / math.sqrt(conv_kernel)
            )
        method = parse_method(method)
        self.heads = (num_heads, num_kv_heads)
        shape = (method, self.head_dim, self.heads)
        self.mechanism = Redrawn(*shape, redraw_every) if redraw_every else Mechanism(*shape)

    @classmethod
    def from_multihead(cls, source: nn.MultiheadAttention, method: MethodLike, **options: Any) -> Self:
        """A layer with a copy of `source`'s weights, layout and mode. `options` go to the constructor."""
        if source.bias_k is not None or source.add_zero_attn:
            raise ValueError("add_bias_kv and add_zero_attn are not supported")
        if options.get("num_kv_heads", source.num_heads) != source.num_heads:
            raise ValueError("nn.MultiheadAttention has a key head for every query head, so num_kv_heads cannot differ")
        options = {"dropout": source.dropout, "batch_first": source.batch_first, **options}
        bias = source.in_proj_bias is not None
        layer = cls(
            source.embed_dim, source.num_heads, method, bias=bias, kdim=source.kdim, vdim=source.vdim, **options
        )
        layer.to(source.out_proj.weight)
        for name, parameter in source.named_parameters():
            owner, _, leaf = name.rpartition(".")
            setattr(layer.get_submodule(owner), leaf, copy.deepcopy(parameter))
        return layer.train(source.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        key_mask: Tensor | None = None,
        segment_ids: Tensor | None = None,
        state: CausalState | None = None,
        group: Group = None,
    ) -> tuple[Tensor, None]:
        """The output and, where `nn.MultiheadAttention` has the weights, None.

        Padding is `key_mask` (true for a real token) or `key_padding_mask` (true or -inf for padding). An `attn_mask`
        must be the causal one unless the method is Exact. A call whose `key` is not `query` itself is
        cross-attention, and there no query affects another's output. With a `state`, or a process `group`, the input
        is the latest stretch of a sequence, or this rank's; see `kattn.attention`.
        """
        key = query if key is None else key
        value = key if value is None else value
        if need_weights:
            raise ValueError("kattn never forms the attention weights; pass need_weights=False")
        if query.is_nested:
            return self._nested(query, key, value, is_causal), None
        if key_padding_mask is not None:
            if key_mask is not None:
                raise ValueError("give key_mask or key_padding_mask, not both")
            key_mask = _allowed(key_padding_mask)
            if key_mask is None:
                raise ValueError("a floating-point key_padding_mask must hold 0 for a real token and -inf for padding")
        if not query.ndim == key.ndim == value.ndim in (2, 3):
            raise ValueError(f"inputs must be [batch, length, width] or [length, width], not {list(query.shape)}")
        is_self, shared, unbatched = key is query, value is key, query.ndim == 2
        if unbatched:
            query, key, value = query[None], key[None], value[None]
            key_mask, segment_ids = (None if x is None else x[None] for x in (key_mask, segment_ids))
        elif not self.batch_first:
            query, key, value = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
        key_mask = checked_mask("key_mask", key_mask, key[:, None])
        if key_mask is not None:  # or a NaN in the padding would reach the weights' gradients
            key = torch.where(key_mask[..., None], key, 0)
            value = value if shared else torch.where(key_mask[..., None], value, 0)
        options: dict[str, Any] = {"key_mask": key_mask, "segment_ids": segment_ids, "is_causal": is_causal}
        if state is not None or group is not None:
            if not is_self:
                raise ValueError("a state or a group needs self-attention")
            options |= {"state": state, "group": group}
        if attn_mask is not None:
            options |= self._dense_options(attn_mask, len(query))
        out = self._attend(key if is_self else query, key, key if shared else value, options)
        return out[0] if unbatched else out if self.batch_first else out.transpose(0, 1), None

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        is_self, mask, segment_ids = query is key, options["key_mask"], options["segment_ids"]
        if self.conv_weight is not None and (not is_self or "attn_mask" in options):
            raise ValueError("conv_kernel needs self-attention and no attn_mask other than the causal one")
        if self.conv_input:
            if value is not key:
                raise ValueError("conv_input needs one tensor as query, key and value")
            query = key = value = self._convolve(key.mT[..., None], options)[..., 0].mT
        q, k, v = (rearrange(x, "b l (h d) -> b h l d", d=self.head_dim) for x in self._project(query, key, value))
        state, group = options.get("state"), options.get("group")
        if self.rope_base is not None:
            positions = token_positions(k.shape[2], mask, segment_ids, k.device) + tokens_before(k, mask, state, group)
            k = rotate(k, positions, self.rope_base)
            if is_self or options["is_causal"]:
                q = rotate(q, positions[:, k.shape[2] - q.shape[2] :], self.rope_base)
            else:
                q = rotate(q, token_positions(q.shape[2], None, None, q.device), self.rope_base)
        if self.training and self.dropout:
            options["dropout_p"] = self.dropout
        if self.training and isinstance(self.mechanism, Redrawn):
            self.mechanism.follow(self.out_proj)
        out = self.mechanism(q, k, v, query_mask=mask if is_self else None, independent_queries=not is_self, **options)
        if self.conv_weight is not None and not self.conv_input:
            v = v if v.shape[1] == q.shape[1] else v.repeat_interleave(q.shape[1] // v.shape[1], 1)
            out = out + self._convolve(v, options)
        return self.out_proj(rearrange(out, "b h l d -> b l (h d)"))

    def _convolve(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        assert self.conv_weight is not None
        mask, state, group = options["key_mask"], options.get("state"), options.get("group")
        if state is None and group is None:
            return convolve(x, self.conv_weight, mask, options["segment_ids"], options["is_causal"])
        return convolve_stretch(x, self.conv_weight, mask, options["is_causal"], state, group)

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        # Three products, not one: the results come out dense, and their gradients need no joining.
        packed = self.in_proj_weight
        weights: Any = (
            [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
            if packed is None
            else packed.split(self.widths)
        )
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.split(self.widths)
        return [F.linear(x, weight, bias) for x, weight, bias in zip(inputs, weights, biases)]

    def _dense_options(self, attn_mask: Tensor, batch: int) -> dict[str, Any]:
        allowed = _allowed(attn_mask)
        if allowed is not None and allowed.all():
            return {}
        queries, keys = attn_mask.shape[-2:]
        if allowed is not None and queries <= keys and allowed.equal(torch.ones_like(allowed).tril(keys - queries)):
            return {"is_causal": True}
        dense = attn_mask if allowed is None else allowed
        return {"attn_mask": dense.unflatten(0, (batch, -1)) if dense.ndim == 3 else dense}

    def _nested(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
        """nn.TransformerEncoder turns a padded batch into a nested tensor in eval mode."""
        if key is not query or value is not query:
            raise ValueError("nested tensors are supported for self-attention only")
        rows = list(query.unbind())
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        lengths = [len(row) for row in rows]
        mask = (
            torch.arange(padded.shape[1], device=padded.device) < torch.tensor(lengths, device=padded.device)[:, None]
        )
        out = self._attend(padded, padded, padded, {"key_mask": mask, "segment_ids": None, "is_causal": is_causal})
        return torch.nested.as_nested_tensor([row[:length] for row, length in zip(out, lengths)], layout=query.layout)


def _xavier(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, columns)))


def _allowed(mask: Tensor) -> Tensor | None:
    """A mask in PyTorch's convention as true for what is attended to, or None if it is a bias."""
    if not mask.is_floating_point():
        return mask == 0
    allowed = mask == 0
    return allowed if (allowed | (mask <= -1e4)).all() else None
