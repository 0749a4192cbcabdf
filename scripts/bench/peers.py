"""PyPI's performer-pytorch, nystrom-attention and fla-core, set up to do the attention and nothing else."""

import contextlib
import importlib.util
import io
from collections.abc import Callable
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

import kattn
from kattn.approx.solves import iterative_pinv

LONGEST_CAUSAL = 4096  # performer-pytorch's causal form needs gigabytes beyond this


class Peer(NamedTuple):
    name: str
    inputs: tuple[Tensor, ...]  # already in the layout that it wants
    run: Callable[[], Tensor]  # [B, H, L, D]


def peer_for(method: kattn.Method, tensors: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool) -> Peer | None:
    query, key, value = tensors
    _, heads, length, dim = query.shape
    if isinstance(method, kattn.Performer) and is_causal and query.is_cuda and importlib.util.find_spec("fla"):
        return _chunked(method, tensors, mask)
    if isinstance(method, kattn.Performer) and importlib.util.find_spec("performer_pytorch"):
        from performer_pytorch import FastAttention

        if is_causal and length > LONGEST_CAUSAL:
            return None
        with contextlib.redirect_stdout(io.StringIO()):
            fast = FastAttention(dim, method.features, causal=is_causal).to(query.device)

        def run() -> Tensor:  # its own layer handles padding by zeroing the values
            return fast(query, key, value if mask is None else value.masked_fill(~mask[:, None, :, None], 0))

        return Peer("performer-pytorch", tensors, run)
    if isinstance(method, kattn.Nystrom) and importlib.util.find_spec("nystrom_attention"):
        from nystrom_attention import NystromAttention

        layer = NystromAttention(heads * dim, dim, heads, num_landmarks=method.landmarks, residual=False)
        layer.to_qkv = layer.to_out = nn.Identity()
        packed = rearrange(torch.stack(tensors).detach(), "n b h l d -> b l (n h d)").requires_grad_(
            query.requires_grad
        )

        def run() -> Tensor:
            # It fails on plain half precision, but not under autocast.
            with torch.autocast(query.device.type, query.dtype, enabled=query.element_size() < 4):
                return rearrange(layer(packed, mask), "b l (h d) -> b h l d", h=heads)

        return Peer("nystrom-attention", (packed,), run)
    return None


def _chunked(method: kattn.Performer, tensors: tuple[Tensor, ...], mask: Tensor | None) -> Peer:
    """flash-linear-attention on the same features, with no stabiliser for the keys: random tokens need none."""
    from fla.ops.linear_attn import chunk_linear_attn

    query, key, value = inputs = tuple(
        x.detach().transpose(1, 2).contiguous().requires_grad_(x.requires_grad) for x in tensors
    )
    scale = query.shape[3] ** -0.5
    projections = method.draw(query.shape[3]).to(query).T * scale**0.5

    def run() -> Tensor:
        keys = (key @ projections - key.square().sum(-1, keepdim=True) * (scale / 2)).exp()
        keys = keys if mask is None else keys * mask[:, :, None, None]
        return chunk_linear_attn((query @ projections).softmax(-1), keys, value, scale=1.0)[0].transpose(1, 2)

    return Peer("flash-linear-attention", inputs, run)


def three_softmaxes(query: Tensor, key: Tensor, value: Tensor, method: kattn.Nystrom) -> Tensor:
    """The paper's formula as anyone would write it in torch."""
    query_marks, key_marks = (x.unflatten(2, (method.landmarks, -1)).mean(3) for x in (query, key))
    scale = query.shape[3] ** -0.5
    with kattn.backend("torch"):
        inverse = iterative_pinv(((query_marks * scale) @ key_marks.mT).softmax(-1), method.iterations)
    return (query @ (key_marks * scale).mT).softmax(-1) @ (
        inverse @ (((query_marks * scale) @ key.mT).softmax(-1) @ value)
    )
