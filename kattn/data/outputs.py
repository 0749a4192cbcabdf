"""Folders that kattn writes into, one process at a time."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

_LOCK = ".kattn.lock"  # inside the folder, whose parent may be read-only
_SCRATCH = "kattn-unfinished"  # in plain sight, since a killed process leaves it behind


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other processes out. The lock dies with its process, and a folder left empty goes."""
    from filelock import FileLock, Timeout

    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} already exists and is not a folder; choose another --output")
    made = list(itertools.takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"{folder} is in use by another kattn run; wait for it, or choose another --output") from None
    try:
        yield
    finally:
        # Before releasing, so that nobody holds the file as it goes. Windows refuses, and removes it on release.
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()


def contents(folder: Path) -> list[Path]:
    """What a folder holds besides its lock."""
    return [path for path in folder.iterdir() if path.name != _LOCK] if folder.exists() else []


@contextlib.contextmanager
def model_folder(output: Path) -> Iterator[Path]:
    """A folder to save a model in, whose files then move to `output`, which must be new or empty.

    The config moves last, so a folder that loads is whole. What a killed process left there is cleared first.
    """
    scratch = output / _SCRATCH
    with claim(output):
        _discard(scratch)
        if contents(output):
            raise ValueError(f"{output} already exists and is not an empty folder")
        try:
            (scratch / "model").mkdir(parents=True)
            yield scratch / "model"
            names = sorted((path.name for path in contents(scratch / "model")), key=lambda name: name == "config.json")
            (scratch / "names").write_text(json.dumps(names), encoding="utf-8")
            (scratch / "names").rename(scratch / "moving.json")
            for name in names:
                (scratch / "model" / name).rename(output / name)
        finally:
            _discard(scratch)


def _discard(scratch: Path) -> None:
    """Remove a scratch folder, with the files that had left it if not all had."""
    if (scratch / "moving.json").is_file() and (scratch / "model" / "config.json").exists():
        moving = json.loads((scratch / "moving.json").read_text(encoding="utf-8"))
        for path in contents(scratch.parent):
            if path.name in moving and not (scratch / "model" / path.name).exists():
                path.rename(scratch / "model" / path.name)
    if scratch.exists():
        shutil.rmtree(scratch)
