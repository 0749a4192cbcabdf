"""Time and peak memory of a call."""

import functools
import platform
import time
import tracemalloc
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

T = TypeVar("T")


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def work_clock(device: torch.device) -> float:
    """A clock that stands still while kernels are compiled or loaded, which any call may be the first to need."""
    compiler = _compiler_timer()
    return clock(device) - (compiler.duration if compiler.done else 0.0)


@functools.cache
def _compiler_timer() -> Any:
    from numba.core import event  # slow to import, and training needs only `clock`

    timer = event.TimingListener()
    event.register("numba:compiler_lock", timer)
    return timer


def timed(fn: Callable[[], T], device: torch.device, at_least: float = 0.05) -> tuple[T, float]:
    """The result and the best time in seconds, repeating a quick call until `at_least` seconds or 20 runs."""
    times: list[float] = []
    while not times or (sum(times) < at_least and len(times) < 20):
        start = work_clock(device)
        result = fn()
        times.append(work_clock(device) - start)
    return result, min(times)


def peak_bytes(fn: Callable[[], Any], device: torch.device) -> int:
    """The most memory that `fn` held at once, its result included and its inputs not. `fn` runs twice."""
    fn()  # what it imports and compiles is no part of a call
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        fn()
        return torch.cuda.max_memory_allocated(device) - before
    with _Allocations():
        torch.empty(0)  # the first operator under a dispatch mode imports much of torch
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        with _Allocations() as allocations:
            fn()
        allocations.count(0)
    finally:
        if not was_tracing:
            tracemalloc.stop()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    """Follows the storage of every tensor made, and adds what tracemalloc sees, which is NumPy's arrays above all.

    Unlike the process's size, that is repeatable.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if storage.data_ptr() not in given:
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, change: int) -> None:
        """Close the stretch of time in which tensors held `live` bytes."""
        self.peak = max(self.peak, self.live + max(tracemalloc.get_traced_memory()[1] - self.before, 0))
        tracemalloc.reset_peak()
        self.live += change


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else str(device)
