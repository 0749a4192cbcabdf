"""A run's output folder. Everything in it appears whole or not at all, whenever the process dies."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kattn.methods.spelling import method_table, parse_method

FORMAT = 1
_UNFINISHED = ".unfinished-"
_MAY_CHANGE = {"train.device", "train.recompute"}  # between a run and its resumption


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, tables: dict[str, dict[str, Any]], resume: bool) -> None:
        """Refuse a folder that holds anything but, when resuming, this same run."""
        if not self.path.exists() or (
            self.path.is_dir() and all(p.name.startswith(_UNFINISHED) for p in self.path.iterdir())
        ):
            return
        if not (self.path / "run.json").is_file():
            raise ValueError(f"{self.path} already exists and holds no kattn run; choose another --output")
        if not resume:
            raise ValueError(f"{self.path} already holds a run; continue it with --resume, or choose another --output")
        before = self.read("run.json")
        if "method" in before:  # a run from before an option existed had its default
            before["method"] = method_table(parse_method(before["method"]))
        changes = [
            f"{section}.{key} was {before[section][key]!r}"
            for section, table in tables.items()
            for key, value in table.items()
            if before[section].get(key, value) != value and f"{section}.{key}" not in _MAY_CHANGE
        ]
        if changes:
            raise ValueError(f"{self.path} was started with other settings: {', '.join(changes)}")

    def read(self, name: str | Path) -> dict[str, Any]:
        content = json.loads((self.path / name).read_text(encoding="utf-8"))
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
        """Their names, oldest first."""
        return sorted(path.name for path in self.path.glob("checkpoint-*"))

    def tidy(self) -> None:
        """Remove all but the newest checkpoint, and whatever was left unfinished."""
        for name in self.checkpoints()[:-1]:
            (self.path / name).rename(self.scratch(f"old-{name}"))
        for path in self.path.glob(_UNFINISHED + "*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
