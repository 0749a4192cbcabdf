"""Fair timing, and tables."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from kattn.measuring.resources import clock, hardware


def race(runners: Mapping[str, Callable[[], Any]], device: torch.device, patience: float = 1.0) -> dict[str, float]:
    """Each runner's best time. They take turns, so that a busy moment slows them alike.

    Each runs until it has had `patience` seconds, and at least three times unless one run takes longer than that.
    """
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(200):
        for name, runner in runners.items():
            past = times[name]
            if not past or sum(past) < patience or (len(past) < 3 and min(past) < patience):
                start = clock(device)
                runner()
                past.append(clock(device) - start)
    return {name: min(past) for name, past in times.items()}


def heading(title: str, device: torch.device, columns: Iterable[str]) -> None:
    columns = list(columns)
    print(f"\n{title}; {hardware(device)}; torch {torch.__version__}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Iterable[Any]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
