"""A run's output folder. Everything in it appears whole or not at all, whenever the process dies."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kattn.data.outputs import contents
from kattn.methods.spelling import method_table, parse_method

FORMAT = 2  # 1 lacks the settings below
_UNFINISHED = ".unfinished-"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]{9})")
# Between a run and its resumption. The data itself is compared by its fingerprint.
_MAY_CHANGE = {"train.device", "train.recompute", "task.files"}
# What a run had, if it is from before the setting.
_FORMERLY = {
    "task.dataset": "",
    "task.subexpressions": False,
    "model.causal": False,
    "model.pooling": "mean",
    "model.conv_input": False,
    "model.pretrained": "",
    "train.curriculum": 0,
    "train.batch_tokens": 0,
    "train.stop_at": 0,
}


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step:09d}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, tables: dict[str, dict[str, Any]], resume: bool) -> None:
        """Refuse a folder that holds anything but, when resuming, this same run."""
        if all(path.name.startswith(_UNFINISHED) for path in contents(self.path)):
            return
        if not (self.path / "run.json").is_file():
            raise ValueError(f"{self.path} already exists and holds no kattn run; choose another --output")
        if not resume:
            raise ValueError(f"{self.path} already holds a run; continue it with --resume, or choose another --output")
        before = self.read("run.json")
        if {name for name, table in before.items() if isinstance(table, dict)} != set(tables):
            raise ValueError(f"{self.path} holds another kind of run, which this command cannot resume")
        if bool(before.get("method")) != bool(tables.get("method")):
            raise ValueError(
                f"{self.path} was started with {'a' if before['method'] else 'no'} method among its settings"
            )
        if before.get("method"):  # a run from before an option existed had its default
            before["method"] = method_table(parse_method(before["method"]))
        changes = [
            f"{name} was {old!r}"
            for section, table in tables.items()
            for key, value in table.items()
            if (old := before[section].get(key, _FORMERLY.get(name := f"{section}.{key}", value))) != value
            and name not in _MAY_CHANGE
        ]
        if changes:
            raise ValueError(f"{self.path} was started with other settings: {', '.join(changes)}")

    def read(self, name: str | Path) -> dict[str, Any]:
        try:
            content = json.loads((self.path / name).read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(f"{self.path / name} is damaged, or was not written by kattn: {error}") from None
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise ValueError(f"{self.path / name} was not written by kattn")
        if content["format"] > FORMAT:
            raise ValueError(
                f"{self.path / name} is in format {content['format']}, but this kattn reads up to {FORMAT}"
            )
        return content

    def write(self, name: str | Path, content: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with self.publishing(name) as scratch:
            scratch.write_text(json.dumps({"format": FORMAT, **content}, indent=1) + "\n", encoding="utf-8")

    def scratch(self, name: str | Path) -> Path:
        path = self.path / name
        return path.with_name(_UNFINISHED + path.name)

    @contextlib.contextmanager
    def publishing(self, name: str | Path) -> Iterator[Path]:
        """A path to write a file or a folder to, which takes the place of `name` once it is on disk."""
        scratch = self.scratch(name)
        yield scratch
        for file in filter(Path.is_file, [scratch, *scratch.rglob("*")]):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        scratch.replace(self.path / name)

    def checkpoints(self) -> list[str]:
        """The names of the run's own, oldest first. A copy under any other name is the user's."""
        return sorted(path.name for path in contents(self.path) if self._is_checkpoint(path))

    def _is_checkpoint(self, path: Path) -> bool:
        named = _CHECKPOINT.fullmatch(path.name)
        if named is None or path.is_symlink() or not (path / "progress.json").is_file():
            return False
        return self.read(Path(path.name, "progress.json"))["progress"]["step"] == int(named[1])

    def tidy(self) -> None:
        """Remove all but the newest checkpoint, and whatever was left unfinished."""
        for name in self.checkpoints()[:-1]:
            (self.path / name).rename(self.scratch(f"old-{name}"))
        for path in self.path.glob(_UNFINISHED + "*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
