"""Bidirectional rows: the queries of a key head are sorted too, so that those of a tile want the same keys."""

import torch
from torch import Tensor

from kattn.approx.kmeans import metric_root, spread
from kattn.backends.index import CLUSTER, SCOUTED
from kattn.backends.tiles import TILE
from kattn.methods.base import Call
from kattn.methods.refined import tuning
from kattn.methods.refined.indexing import harmless
from kattn.methods.refined.tiles.keys import clustered, compact, count_of, joined
from kattn.methods.refined.tiles.queries import Layout, Queries, scout, unusual
from kattn.ops.masks import real_first, take_tokens, true_mask
from kattn.ops.sparse import sort_tiles
from kattn.runtime import group_rows, inverse_order, widen


def layout(call: Call, most_exact: int) -> Layout:
    """A row with up to `most_exact` real queries or keys is exact."""
    (batch, heads, _, _), (real, wanted, pooled) = call.key.shape, call.padding
    group, device = call.query.shape[1] // heads, call.key.device
    key, value = (compact(x, real).flatten(0, 1) for x in (call.key, call.value))
    query = compact(call.query, pooled).unflatten(1, (heads, group)).flatten(0, 1).transpose(1, 2)  # [N, L, G, D]
    counts, asked, length = count_of(real, call.key, heads), count_of(pooled, call.query, heads), query.shape[1]
    shapers = widen(torch.take_along_dim(query, spread(asked, -(-tuning.SHAPERS // group))[..., None, None], 1))
    shapers = shapers.flatten(1, 2) * call.scale
    found = clustered(shapers[:, None], key[:, None], value[:, None], counts, tuning.TILE_MARGIN)
    keys = joined(key, value, torch.arange(key.shape[1], device=device) < counts, [found])

    rows = query.flatten(1, 2)
    with torch.no_grad():
        some = group_rows(found.keys[:, 0], spread((counts + CLUSTER - 1) // CLUSTER, tuning.TOKENS))
        order = sort_tiles(harmless(widen(rows) * call.scale) @ metric_root(some), asked * group, rows)
    blocks = _scouted(length // CLUSTER, counts, asked)
    scouts = scout(rows.unflatten(1, (blocks.shape[1], -1)), keys, blocks, call.scale)
    is_wanted = compact(true_mask(wanted, call.query)[:, None, :, None], pooled)[:, 0, :, 0]

    def tiled(x: Tensor) -> Tensor:
        return group_rows(x, order).unflatten(1, (-1, TILE))

    def restore(out: Tensor) -> Tensor:
        out = group_rows(out.flatten(1, 2), inverse_order(order)).view(batch, heads, length, group, -1)
        out = out.transpose(2, 3).flatten(1, 2)[:, :, : call.query.shape[2]]
        return out if pooled is None else take_tokens(out, inverse_order(real_first(pooled)))

    tiles = tiled(rows)
    is_real = (torch.arange(rows.shape[1], device=device) < asked * group).unflatten(1, (-1, TILE))
    queries = Queries(
        tiles,
        unusual(tiles.flatten(1, 2)[:, None], keys.gauges, call.scale).view_as(is_real),
        **{name: tiled(x.flatten(1, 2)) for name, x in scouts._asdict().items()},
        is_real=is_real,
        is_wanted=tiled(is_wanted.repeat_interleave(heads, 0).repeat_interleave(group, 1)),
        is_exact=~is_real | (counts.minimum(asked) <= most_exact)[..., None],
        stops=counts[..., None].expand_as(is_real),
        reach=((counts + TILE - 1) // TILE).expand(is_real.shape[:2]),
        stage=counts.new_zeros(is_real.shape[:2]),
    )
    weights = keys.terms.new_full((1, tuning.PROBES), 1 / tuning.PROBES)
    return Layout(keys, queries, spread(asked * group, tuning.PROBES), weights, restore)


def _scouted(count: int, keys: Tensor, queries: Tensor) -> Tensor:
    """[N, count, S]: what each block of queries looks at. The first; in self-attention, the last and its own too."""
    last = torch.where(keys == queries, (keys - 1) // CLUSTER, 0)[..., None].expand(-1, count, 1)
    own = torch.arange(count, device=keys.device)[:, None] + torch.arange(-SCOUTED, SCOUTED + 1, device=keys.device)
    between = torch.where((own > 0) & (own < last), own, -1)
    return torch.cat([torch.zeros_like(last), torch.where(last > 0, last, -1), between], 2)
