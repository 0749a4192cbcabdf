"""A run's settings: a TOML file, and `section.key=value` overrides."""

import dataclasses
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kattn.data.classification import Classification
from kattn.data.examples import Task
from kattn.data.files import read_text
from kattn.data.language import Language
from kattn.data.listops import ListOps
from kattn.data.lra import Pathfinder, Retrieval
from kattn.data.recall import Recall
from kattn.data.settings import choice, from_table, number
from kattn.methods.base import Method
from kattn.methods.spelling import method_table, parse_method
from kattn.models.transformer import POSITIONS

TASKS: dict[str, Any] = {task.name: task for task in (Classification, Language, ListOps, Pathfinder, Recall, Retrieval)}
_SECTIONS = ("task", "method", "model", "train")


@dataclass(frozen=True)
class ModelSettings:
    layers: int = number(2, 1, 2**10)
    width: int = number(64, 1, 2**14)
    heads: int = number(2)
    feed_forward: int = number(128, 1, 2**16)
    dropout: float = number(0.1, 0, 0.99)
    positions: str = choice(*POSITIONS)
    conv_kernel: int = number(0, 0, 2**12)
    redraw_every: int = number(0, 0)
    matching_init: bool = False
    query_bias: float = number(0.0, 0)


@dataclass(frozen=True)
class TrainSettings:
    steps: int = number(1000, 1, 10**9 - 1)
    warmup: int = number(100, 0)
    batch: int = number(32, 1, 2**16)  # rows a step, over all processes and accumulation
    accumulation: int = number(1)
    learning_rate: float = number(1e-3, 0)
    weight_decay: float = number(0.0, 0)
    clip: float = number(1.0, 0)  # on the gradient's norm; 0 for none
    precision: str = choice("fp32", "bf16", "fp16")
    recompute: bool = False  # gradient checkpointing
    split_sequences: bool = False  # processes share each row, and not the batch
    eval_every: int = number(250)  # steps between validations, each followed by a checkpoint
    eval_rows: int = number(0, 0)  # of the validation split; 0 for all
    seed: int = number(0, 0)
    device: str = choice("auto", "cpu")


@dataclass(frozen=True)
class Config:
    task: Task
    method: Method
    model: ModelSettings
    train: TrainSettings

    def tables(self) -> dict[str, dict[str, Any]]:
        """Every setting, defaults included."""
        task: Any = self.task
        others = {name: dataclasses.asdict(getattr(self, name)) for name in ("model", "train")}
        return {"task": {"name": task.name, **dataclasses.asdict(task)}, "method": method_table(self.method), **others}


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """An override's value is TOML, or else text. `method=SPELLING` replaces the whole `[method]` table."""
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    for name, table in tables.items():
        if name not in _SECTIONS or not isinstance(table, dict):
            raise ValueError(f"{path} has {name!r}, which is not one of the tables {', '.join(_SECTIONS)}")
    for override in overrides:
        target, equals, text = override.partition("=")
        section, _, key = target.partition(".")
        if equals and target == "method":
            tables["method"] = method_table(parse_method(text))
        elif equals and key and section in _SECTIONS:
            tables.setdefault(section, {})[key] = _value(text)
        else:
            raise ValueError(f"write {override!r} as section.key=value, with a section among {', '.join(_SECTIONS)}")
    task = dict(tables.get("task", {}))
    if (name := str(task.pop("name", ""))) not in TASKS:
        raise ValueError(f"task.name must be one of {', '.join(TASKS)}, not {name!r}")
    return Config(
        from_table(TASKS[name], task, "task"),
        parse_method(tables.get("method", "exact")),
        from_table(ModelSettings, tables.get("model", {}), "model"),
        from_table(TrainSettings, tables.get("train", {}), "train"),
    )


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
