"""Fair timing, and tables."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import kattn
from kattn.measuring.resources import clock, hardware


def race(runners: Mapping[str, Callable[[], Any]], device: torch.device, patience: float = 1.0) -> dict[str, float]:
    """Each runner's best time. They take turns, so that a busy moment slows them alike.

    Each runs until it has had `patience` seconds, and at least three times unless one run takes longer than that.
    """
    _load_kernels(device)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(200):
        for name, runner in runners.items():
            past = times[name]
            if not past or sum(past) < patience or (len(past) < 3 and min(past) < patience):
                start = clock(device)
                runner()
                past.append(clock(device) - start)
    return {name: min(past) for name, past in times.items()}


def on_fastest_backend(sdpa: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    if device.type == "cpu":
        return sdpa
    runners, seconds = {}, {}
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        runners[backend.name] = sdpa_kernel(backend)(sdpa)
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # it lacks this case
            runners[backend.name]()
            seconds |= race({backend.name: runners[backend.name]}, device, 0.05)
    return runners[min(seconds, key=seconds.__getitem__)]


@functools.cache
def _load_kernels(device: torch.device) -> None:
    """Or the first runner to need them would be timed with their loading."""
    bidirectional = [(method, False) for method in ("performer:map=sampled", "nystrom")]
    for method, is_causal in (("refined", True), ("performer", True), *bidirectional):
        x = torch.randn(1, 2, 4096, 64, device=device, requires_grad=True)
        with torch.enable_grad():
            kattn.attention(x, x, x, method, is_causal=is_causal).sum().backward()


def heading(title: str, device: torch.device, columns: Iterable[str]) -> None:
    columns = list(columns)
    print(f"\n{title}; {hardware(device)}; torch {torch.__version__}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Iterable[Any]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
