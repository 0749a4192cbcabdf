import json
from pathlib import Path

import pytest

from kattn.cli import main


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Runs `kattn train` in an empty working folder, and returns the metrics."""
    monkeypatch.chdir(tmp_path)

    def train(*arguments, output="out"):
        assert main(["train", *arguments, "train.device=cpu", "--output", output]) == 0
        return json.loads(Path(output, "metrics.json").read_text())

    return train


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and returns its message."""

    def run(*arguments):
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    return run
