"""Compiling Triton kernels for a card that is not there, and what that card would refuse."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

# For one block, from NVIDIA's CUDA programming guide.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
MOST_SPILLED = 1024  # bytes a thread: as much again as its registers hold


@contextlib.contextmanager
def compiling(capability: int) -> Iterator[dict[str, Any]]:
    """Turns each launch into a compilation, and collects the kernels."""
    driver, run, found = mock.Mock(), triton.JITFunction.run, {}
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # kernels are cached by device
    triton.runtime.driver.set_active(driver)

    def compile_only(function: Any, *arguments: Any, **options: Any) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        found[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield found


def spilled_bytes(kernel: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))


def has_narrow_product(kernel: Any) -> bool:
    """Whether one of Hopper's warp-group products has a side under 64, as those that have faulted do."""
    lines = [line for line in kernel.asm["ttgir"].splitlines() if "warp_group_dot " in line]
    return any(int(side) < 64 for line in lines for shape in re.findall(r"<(\d+)x(\d+)x", line) for side in shape)


def fit(title: str, kernels: list[Any], capability: int) -> bool:
    """Prints the figures, and each kernel that is at fault."""
    figures = [(kernel, kernel.metadata.shared, spilled_bytes(kernel)) for kernel in kernels]
    most = f"at most {max(x[1] for x in figures)} bytes shared and {max(x[2] for x in figures)} spilled"
    faults = [
        f"  {kernel.name}: {fault}"
        for kernel, shared, spilled in figures
        for fault, is_found in (
            (f"{shared} bytes shared", shared > SHARED_BYTES[capability]),
            (f"{spilled} bytes spilled", spilled > MOST_SPILLED),
            ("a narrow product", has_narrow_product(kernel)),
        )
        if is_found
    ]
    print(f"sm_{capability}, {title}: {len(kernels)} kernels, {most}", *faults, sep="\n", flush=True)
    return not faults
