"""Dropout that is cheap on a CPU, where PyTorch's takes a tenth of a linear-attention model's step."""

import numpy as np
import torch
from torch import Tensor, nn

from kattn.runtime import can_branch

_LEVELS = 2**16


class Dropout(nn.Dropout):
    """Spends 16 random bits on an element. They follow from the global generator, so recomputation agrees."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and 0 < dropped < _LEVELS and can_branch(x)):
            return super().forward(x)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
        kept = torch.from_numpy(bits.view(np.uint16)[: x.numel()] >= dropped).view(torch.uint8).view(x.shape)
        return (x * kept).mul_(_LEVELS / (_LEVELS - dropped))
