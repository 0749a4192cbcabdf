"""Batches of rows of similar length. A step's batch follows from the seed and the step, so resuming needs no state."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kattn.data.examples import IGNORED, Examples
from kattn.data.spool import lengths

_ROUND = 32  # oneDNN keeps kernels and buffers for every shape it meets, which came to gigabytes
_POOL = 32  # batches whose rows are sorted by length together


class Schedule:
    def __init__(self, examples: Examples, batch: int, seed: int) -> None:
        self.lengths = lengths(examples.rows)
        self.batch, self.seed, self.per_epoch = batch, seed, -(-len(examples) // batch)
        self._epoch, self._batches = -1, np.empty(0)

    def rows(self, step: int) -> Any:
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            order = np.resize(rng.permutation(len(self.lengths)), self.per_epoch * self.batch)  # repeats fill the last
            pools = np.split(order, range(_POOL * self.batch, len(order), _POOL * self.batch))
            order = np.concatenate([pool[self.lengths[pool].argsort(kind="stable")] for pool in pools])
            self._epoch, self._batches = epoch, rng.permutation(order.reshape(-1, self.batch))
        return self._batches[index]


def count_targets(examples: Examples) -> int:
    return sum(int(np.count_nonzero(target != IGNORED)) for target in examples.targets)


def collate(
    examples: Examples, device: torch.device, limit: int = 0, padding: int = 0
) -> tuple[dict[str, Tensor], Tensor]:
    """The model's arguments, and the targets. Ragged rows are padded to a round length, if that is within `limit`."""
    inputs = {}
    for rows, ids_name, mask_name in (
        (examples.rows, "input_ids", "attention_mask"),
        (examples.pairs, "pair_ids", "pair_mask"),
    ):
        if rows is not None:
            ids = _padded(rows, padding, limit)
            inputs[ids_name] = torch.from_numpy(ids).to(device)
            if not (mask := np.arange(ids.shape[1]) < lengths(rows)[:, None]).all():
                inputs[mask_name] = torch.from_numpy(mask).to(device)
    if examples.spans is not None:
        inputs["spans"] = torch.from_numpy(_padded(examples.spans, 0, limit)).to(device)
    targets = (
        _padded(examples.targets, IGNORED, limit)
        if np.ndim(examples.targets[0])
        else np.array(examples.targets, np.int64)
    )
    return inputs, torch.from_numpy(targets).to(device)


def _padded(rows: Any, fill: int, limit: int) -> Any:
    width = max(1, *map(len, rows))
    if any(len(row) < width for row in rows):
        width = max(min(width + -width % _ROUND, limit), width)
    table = np.full((len(rows), width, *np.shape(rows[0])[1:]), fill, np.int64)
    for cells, row in zip(table, rows):
        cells[: len(row)] = row
    return table
