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
from kattn.models.transformer import POOLINGS, POSITIONS
from kattn.train.folder import Folder
from kattn.train.lora import MOST_RANK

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
    conv_input: bool = False
    causal: bool = False
    pooling: str = choice(*POOLINGS)
    redraw_every: int = number(0, 0)
    matching_init: bool = False
    query_bias: float = number(0.0, 0)
    pretrained: str = ""  # a transformers model to fine-tune, in place of all the above
    lora: int = number(0, 0, MOST_RANK)  # the rank of its adapters; 0 trains every weight

    def __post_init__(self) -> None:
        changed = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        if self.pretrained and (idle := [name for name in changed if name not in ("pretrained", "lora")]):
            raise ValueError(f"model.{idle[0]} shapes the small transformer, so it does not go with model.pretrained")
        if self.lora and not self.pretrained:
            raise ValueError("model.lora needs model.pretrained")


@dataclass(frozen=True)
class TrainSettings:
    steps: int = number(1000, 1, 10**9 - 1)
    warmup: int = number(100, 0)
    batch: int = number(32, 1, 2**16)  # rows a step, over all processes and accumulation
    batch_tokens: int = number(0, 0)  # long rows come fewer to a step, to stay within this; 0 for no limit
    curriculum: float = number(0.0, 0, 1)  # the share of the steps whose rows are shortened
    first_length: int = number(8, 8)  # of those rows
    accumulation: int = number(1)
    learning_rate: float = number(1e-3, 0)
    weight_decay: float = number(0.0, 0)
    clip: float = number(1.0, 0)  # on the gradient's norm; 0 for none
    precision: str = choice("fp32", "bf16", "fp16")
    recompute: bool = False  # gradient checkpointing
    split_sequences: bool = False  # processes share each row, and not the batch
    eval_every: int = number(250)  # steps between validations, each followed by a checkpoint
    eval_rows: int = number(0, 0)  # of the validation split; 0 for all
    stop_at: float = number(0.0, 0, 1)  # a validation accuracy that ends the run; 0 for none
    seed: int = number(0, 0)
    device: str = choice("auto", "cpu")


@dataclass(frozen=True)
class Config:
    task: Task
    method: Method | None  # a pretrained model keeps its own by default, or else gets Refined
    model: ModelSettings
    train: TrainSettings

    def __post_init__(self) -> None:
        if self.train.stop_at and isinstance(self.task, Language):
            raise ValueError("train.stop_at is an accuracy, which a language model does not report")
        if (
            isinstance(self.task, ListOps)
            and self.task.subexpressions
            and (self.model.pooling != "ends" or self.train.split_sequences)
        ):
            raise ValueError("task.subexpressions needs model.pooling=ends, and does not go with train.split_sequences")

    def tables(self) -> dict[str, dict[str, Any]]:
        """Every setting, defaults included."""
        task: Any = self.task
        others = {name: dataclasses.asdict(getattr(self, name)) for name in ("model", "train")}
        method = method_table(self.method) if self.method else {}
        return {"task": {"name": task.name, **dataclasses.asdict(task)}, "method": method, **others}


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # in a checkout
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """`path` is a TOML file, a shipped config's name, or a run's run.json.

    An override's value is TOML, or else text. `method=SPELLING` replaces the whole `[method]` table.
    """
    tables, changes = _read(path), [_override(text) for text in overrides]
    for_pretrained = tables.pop("pretrained", {})
    in_file = tables.get("model", {}).get("pretrained")
    if in_file or any(table.get("pretrained") for _, table, _ in changes):
        if not in_file:  # its model and method were chosen for the small transformer
            tables |= {"model": {}, "method": {}}
        changes = [*((section, table, False) for section, table in _sections(for_pretrained, path).items()), *changes]
    for section, table, replaces in changes:
        tables[section] = table if replaces else tables.get(section, {}) | table
    task = dict(tables.get("task", {}))
    if (name := str(task.pop("name", ""))) not in TASKS:
        raise ValueError(f"task.name must be one of {', '.join(TASKS)}, not {name!r}")
    model, method = from_table(ModelSettings, tables.get("model", {}), "model"), tables.get("method")
    method = ({"name": "refined"} | method if method else None) if model.pretrained else method or "exact"
    return Config(
        from_table(TASKS[name], task, "task"),
        parse_method(method) if method else None,
        model,
        from_table(TrainSettings, tables.get("train", {}), "train"),
    )


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file() and len(path.parts) == 1:
        shipped = shipped_configs()
        if path.name not in shipped:
            raise ValueError(f"{path} is no file, and none of the shipped configs: {', '.join(shipped)}")
        path = shipped[path.name]
    if path.name == "run.json":
        tables = Folder(path.parent).read(path.name)
        del tables["format"]
    else:
        try:
            tables = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from None
    return _sections(tables, path, "pretrained")


def _sections(tables: dict[str, Any], path: Path, *further: str) -> dict[str, Any]:
    for name, table in tables.items():
        if name not in (*_SECTIONS, *further) or not isinstance(table, dict):
            raise ValueError(f"{path} has {name!r}, which is not one of the tables {', '.join(_SECTIONS)}")
    return tables


def _override(override: str) -> tuple[str, dict[str, Any], bool]:
    """A section, keys for it, and whether they replace all that it had."""
    target, equals, text = override.partition("=")
    section, _, key = target.partition(".")
    if equals and target == "method":
        return "method", method_table(parse_method(text)), True
    if equals and key and section in _SECTIONS:
        return section, {key: _value(text)}, False
    raise ValueError(f"write {override!r} as section.key=value, with a section among {', '.join(_SECTIONS)}")


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
