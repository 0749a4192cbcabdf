"""`linear`."""

from torch import Tensor


def forward(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    return left @ right.mT if offsets is None else (left @ right.mT).add_(offsets[:, None])
