"""What a run starts from: the small transformer, or a pretrained model."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch

from kattn.checks import require_integer
from kattn.data.examples import Data
from kattn.methods.exact import Exact
from kattn.methods.spelling import method_table
from kattn.models.transformer import HEADS, KattnConfig, KattnModel
from kattn.train.config import Config

_MOST_WEIGHTS = 2**30


class Start(ABC):
    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def load(self) -> Data: ...

    @abstractmethod
    def build(self, data: Data) -> Any:
        """The same model on every call."""

    def groups(self, model: Any) -> list[dict[str, Any]]:
        return [{"params": list(model.parameters())}]

    def save(self, model: Any, folder: Path) -> None:
        """May spoil the weights of `model`."""
        model.save_pretrained(folder)


class Untrained(Start):
    def load(self) -> Data:
        return self.config.task.load()

    def build(self, data: Data) -> KattnModel:
        return build_model(self.config, data)


def class_names(data: Data) -> dict[str, Any]:
    """As options of a transformers config."""
    names = dict(enumerate(data.labels))
    return {"id2label": names, "label2id": {label: n for n, label in names.items()}} if names else {}


def build_model(config: Config, data: Data) -> KattnModel:
    torch.manual_seed(config.train.seed)
    settings = config.model
    inner = settings.layers * (4 * settings.width + 2 * settings.feed_forward)
    tables = data.vocab_size + data.length * (settings.positions == "learned")
    inner += settings.layers * settings.conv_kernel * settings.conv_input
    require_integer("the weights of the layers and embeddings", settings.width * (inner + tables), 1, _MOST_WEIGHTS)
    alike = (
        "positions",
        "dropout",
        "conv_kernel",
        "conv_input",
        "causal",
        "pooling",
        "redraw_every",
        "matching_init",
        "query_bias",
    )
    return HEADS[data.head](
        KattnConfig(
            vocab_size=data.vocab_size,
            hidden_size=settings.width,
            intermediate_size=settings.feed_forward,
            num_hidden_layers=settings.layers,
            num_attention_heads=settings.heads,
            max_position_embeddings=data.length,
            **{name: getattr(settings, name) for name in alike},
            method=method_table(config.method or Exact()),
            **class_names(data),
        )
    )
