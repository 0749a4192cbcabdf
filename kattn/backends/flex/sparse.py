"""`attend_tiles` on compiled FlexAttention. Uncompiled, it would ignore the lists and compute every tile."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from kattn.backends.tiles import TILE, Pattern, listed
from kattn.runtime import needs_grad

# Sizes are dynamic, so a variant is a mask, a dtype, a head size or a scale. Past the limit, dynamo would raise.
_DYNAMO = {"recompile_limit": 256, "specialize_float": True}


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, pattern: Pattern, scale: float
) -> tuple[Tensor, Tensor]:
    out, lse = run(query, key, value, bias, pattern, scale, with_lse=True)
    assert lse is not None
    return out, lse


def run(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, pattern: Pattern, scale: float, *, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Without the log-sum-exp and gradients, this compiles for a CPU too."""
    width, trains = value.shape[2], needs_grad(query, key, value, key if bias is None else bias)
    tokens = [_as_head(F.pad(x, (0, spare)) if (spare := -x.shape[2] % 16) else x) for x in (query, key, value)]
    lists, tables = _lists(pattern, trains), [_dense(x) for x in pattern.tables]
    bias = None if bias is None else _dense(bias)
    for x in tokens:
        torch._dynamo.maybe_mark_dynamic(x, [0, 2])
    for x in filter(torch.is_tensor, (*lists.values(), *tables, bias)):
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.ndim)))
    options = _options(max(x.shape[3] for x in tokens) * query.element_size())
    with torch._dynamo.config.patch(_DYNAMO), torch.set_grad_enabled(trains):
        out, lse = _compiled(trains)(*tokens, bias, lists, pattern.sees, tables, scale, options, with_lse)
    return out[:, 0, :, :width], None if lse is None else lse[:, 0]


def _as_head(x: Tensor) -> Tensor:
    """Heads go in the batch dimension, as FlexAttention compiles anew for each number of heads."""
    return _dense(x[:, None])


def _dense(x: Tensor) -> Tensor:
    """No view, as dynamo would fix its base's sizes; and with the usual strides even where a size is 1."""
    if x.requires_grad:
        return x.clone(memory_format=torch.contiguous_format)
    return x.contiguous().view(-1).view(x.shape).detach()


def _lists(pattern: Pattern, trains: bool) -> dict[str, Tensor | None]:
    """A `BlockMask`'s tensors. A backward pass also needs each tile of keys' list of queries."""
    found: dict[str, Tensor | None] = {}
    for kind, tiles in (("", pattern.masked), ("full_", pattern.whole)):
        for side in ("kv", "q"):
            names = f"{kind}{side}_num_blocks", f"{kind}{side}_indices"
            found |= dict.fromkeys(names)
            if tiles is not None and (side == "kv" or trains):
                found |= zip(names, map(_as_head, listed(tiles if side == "kv" else tiles.mT)))
    return found


def _options(row_bytes: int) -> tuple[tuple[str, Any], ...]:
    """The defaults have blocks larger than a tile. These fit the shared memory of every card from sm_80 on."""
    names = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
    blocks = dict.fromkeys(names, TILE if row_bytes <= 256 else TILE // 2)
    others = {"num_warps": 4, "num_stages": 3 if row_bytes <= 128 else 2, "IS_DIVISIBLE": True, "BACKEND": "TRITON"}
    return tuple((blocks | others).items())


@functools.cache
def _compiled(trains: bool) -> Any:
    # Inductor drops a backward configuration whose blocks exceed a tile before it reads the kernel's options.
    # On Hopper its only default does, and autotuning brings in others.
    return torch.compile(_flex, fullgraph=True, mode="max-autotune-no-cudagraphs" if trains else None)


def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Any,
    lists: dict[str, Any],
    sees: Callable[..., Tensor],
    tables: list[Tensor],
    scale: float,
    options: Any,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    mask = BlockMask(
        seq_lengths=(query.shape[2], key.shape[2]),
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=lambda n, _, i, j: sees(n, i, j, *tables),
        **lists,
    )
    biased = None if bias is None else lambda logit, n, _, i, j: logit + bias[n, j]
    arguments: Any = {"scale": scale, "kernel_options": dict(options), "return_aux": AuxRequest(lse=with_lse)}
    out, extra = flex_attention(query, key, value, biased, mask, **arguments)
    return out, extra.lse
