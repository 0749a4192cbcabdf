"""`nearest`, a tile of scores at a time."""

import torch
from torch import Tensor

from kattn.backends.torch import linear
from kattn.runtime import spans, tile_elements


def forward(points: Tensor, pulled: Tensor, offsets: Tensor) -> Tensor:
    step = max(2 * tile_elements(points.device) // pulled.shape[1], 1)
    labels = points.new_empty(points.shape[:2], dtype=torch.long)
    for sets in spans(len(points), 1 if points.shape[1] > step // 8 else step // points.shape[1]):
        for part in spans(points.shape[1], step):
            labels[sets, part] = linear.forward(points[sets, part], pulled[sets], offsets[sets]).argmax(-1)
    return labels
