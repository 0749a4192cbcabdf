"""A ring of keys and values in 16 bits, and a step of decoding on it. For CPUs, without gradients."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.runtime import NARROW_PEAK

_LANES = 32


def narrowed(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both as int16, in whole vectors, and their scales [B, N, L, 2]. A token that is not finite has such a scale."""
    key_scale, value_scale = (x.abs().amax(3, keepdim=True) / NARROW_PEAK for x in (key, value))
    key, value = (
        F.pad((x / scale).nan_to_num_(0, 0, 0).round_().short(), (0, -x.shape[3] % _LANES)).contiguous()
        for x, scale in ((key, key_scale), (value, value_scale))
    )
    return key, value, torch.cat([key_scale, value_scale], 3).contiguous()


def widened(ring: tuple[Tensor, ...], widths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    (key, value, scales), (dim, value_dim) = ring, widths
    return key[..., :dim] * scales[..., :1], value[..., :value_dim] * scales[..., 1:]


def step_narrow(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ring: tuple[Tensor, ...],
    counts: Tensor,
    window: int,
    size: int,
    scale: float,
) -> Tensor:
    """Write one token into `ring`, in place, and attend to the first keys and the last `window`.

    `counts` [B, 1] includes the token. Past the first keys, rank r lies in slot SINKS + (r - SINKS) % size.
    """
    return _kernel()(query, key, value, ring, counts, window, size, scale)


@functools.cache
def _kernel() -> Any:
    from kattn.backends.numba.ring import step

    return step
