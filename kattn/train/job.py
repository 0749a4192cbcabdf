"""What the training loop needs to know about the thing it trains."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kattn.data.examples import Data, Examples
from kattn.train.config import TrainSettings


class Job(ABC):
    settings: TrainSettings
    device: torch.device

    @abstractmethod
    def tables(self) -> dict[str, dict[str, Any]]:
        """The settings that a resumed run must share."""

    @abstractmethod
    def load(self) -> Data: ...

    def shortened(self, train: Examples, length: int, wanted: int) -> Examples:
        """Rows of at most `length` tokens for a curriculum, which will use `wanted`."""
        raise NotImplementedError(f"{type(self).__name__} has no curriculum")

    @abstractmethod
    def build(self) -> tuple[nn.Module, list[dict[str, Any]]]:
        """What is trained and checkpointed, and its parameter groups. A group's `rate` scales its learning rate."""

    @abstractmethod
    def loss(self, model: nn.Module, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        """This process's share of the sum over the targets."""

    @abstractmethod
    def validate(self, weights: dict[str, Tensor], rows: Examples, batch: int) -> dict[str, float]:
        """`loss`, and any other figures. The best model has the highest `accuracy`, or else the lowest loss."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the weights that were last validated."""
