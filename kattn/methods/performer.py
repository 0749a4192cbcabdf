"""FAVOR+: softmax attention through positive orthogonal random features."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.kernels.projections import orthogonal_gaussian, seeded_projections
from kattn.methods.base import Call, Method
from kattn.ops.attend import Partial, attend, merge
from kattn.ops.masks import mask_to_bias, masked_mean
from kattn.ops.runtime import in_slabs, wide
from kattn.ops.scan import scan


@dataclass(frozen=True)
class Performer(Method):
    """Choromanski et al. 2021, "Rethinking Attention with Performers".

    exp(q·k) ≈ mean_f exp(w_f·q - |q|²/2) exp(w_f·k - |k|²/2), with orthogonal Gaussian rows w_f. Each feature
    attends to the keys, then each query to the features, so there is no epsilon and no L × features matrix.
    Guard: when bidirectional, the keys are centred first, which softmax ignores and the estimate does not.
    """

    features: int = 256
    seed: int = 0

    name = "performer"
    needs_training = True

    def __post_init__(self) -> None:
        self._require_integer("features", 1)
        self._require_integer("seed", 0)

    def draw(self, dim: int, index: int = 0) -> Tensor:
        return orthogonal_gaussian(self.features, dim, self.seed, index)

    def compute(self, call: Call) -> Tensor:
        dim, dtype = call.key.shape[-1], wide(call.key.dtype)
        if call.projections is None:
            projections = seeded_projections(self.features, dim, self.seed, call.key.device, dtype)
        elif call.projections.shape != (self.features, dim):
            raise ValueError(f"projections must have shape {[self.features, dim]}, not {list(call.projections.shape)}")
        else:
            # A copy, because DDP rewrites buffers in place between a forward pass and its backward pass.
            projections = call.projections.to(call.key.device, dtype, copy=True)
        return (_causal if call.is_causal else _bidirectional)(call.widened(), projections)


def _summarise(call: Call, projections: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Partial:
    bias = torch.linalg.vector_norm(key, dim=-1, dtype=projections.dtype).square() * (-call.scale / 2)
    if mask is not None:
        bias = torch.where(mask[:, None], bias, -math.inf)
    features = projections.expand(*key.shape[:2], -1, -1)
    return attend(features, key, value, bias, scale=math.sqrt(call.scale), backend=call.backend)


def _read(call: Call, projections: Tensor, summary: Partial) -> Tensor:
    features = projections.expand(*call.key.shape[:2], -1, -1)
    return attend(call.query, features, *summary, scale=math.sqrt(call.scale), backend=call.backend)[0]


def _bidirectional(call: Call, projections: Tensor) -> Tensor:
    def summarise_centred(key: Tensor, value: Tensor, masks: Tensor | None = None) -> Partial:
        mask = None if masks is None else masks[:, 0]
        return _summarise(call, projections, key - masked_mean(key, mask).to(key.dtype), value, mask)

    masks = [] if call.key_mask is None else [call.key_mask[:, None].expand(call.key.shape[:3])]
    means, weights = in_slabs(summarise_centred, call.key, call.value, *masks)
    return _read(call, projections, (means, weights))


def _causal(call: Call, projections: Tensor) -> Tensor:
    def extend(summary: "Partial | None", tokens: slice) -> Partial:
        mask = None if call.key_mask is None else call.key_mask[:, tokens]
        more = _summarise(call, projections, call.key[:, :, tokens], call.value[:, :, tokens], mask)
        return more if summary is None else merge(summary, more)

    summary = None if call.state is None else call.state.summary
    expected = (*call.key.shape[:2], len(projections), call.value.shape[-1])
    if summary is not None and summary[0].shape != expected:
        raise ValueError(f"state has shape {list(summary[0].shape)}, but this call needs {list(expected)}")
    if call.query.shape[2] == 1:
        summary = extend(summary, slice(None))
        out = _read(call, projections, summary)
    else:
        past = call.key.shape[2] - call.query.shape[2]
        key, value, mask = call.key, call.value, call.key_mask
        if past:
            summary = extend(summary, slice(past))
            key, value, mask = key[:, :, past:], value[:, :, past:], None if mask is None else mask[:, past:]
        bias = mask_to_bias(mask, key.dtype)
        out, _ = scan(call.query, key, value, projections, bias, summary, scale=call.scale, backend=call.backend)
        if call.state is not None:
            summary = extend(summary, slice(past, None))
    if call.state is not None:
        call.state.summary = summary
    return out
