"""Compile the Triton kernels for GPUs that need not be present, and check their shared memory and spills."""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import kattn

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # for one block, from NVIDIA's CUDA programming guide
MOST_SPILLED = 1024  # bytes a thread: as much again as its registers hold
CASES = [(kattn.Performer(), False), (kattn.Performer(), True), (kattn.Nystrom(), False)]


def compiled_kernels(capability: int, dtype: torch.dtype, dim: int) -> list[Any]:
    """Those that the methods launch, forward and backward. Each launch is turned into a compilation."""
    driver, run, found = mock.Mock(), triton.JITFunction.run, {}
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # kernels are cached by device
    triton.runtime.driver.set_active(driver)

    def compile_only(function: Any, *arguments: Any, **options: Any) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        found[kernel.hash] = kernel

    chosen = mock.patch("kattn.backends.triton.os", environ={"TRITON_INTERPRET": "1"})  # so that it takes CPU tensors
    with mock.patch.object(triton.JITFunction, "run", compile_only), chosen:
        for method, is_causal in CASES:
            tensors = [torch.randn(1, heads, 2048, dim, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]
            kattn.attention(*tensors, method, is_causal=is_causal, backend="triton").sum().backward()
    return list(found.values())


def spilled_bytes(kernel: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", nargs="+", type=int, choices=SHARED_BYTES, default=list(SHARED_BYTES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--dims", nargs="+", type=int, default=[32, 64, 128])
    arguments, failed = parser.parse_args(), False
    for capability, dtype, dim in itertools.product(arguments.capabilities, arguments.dtypes, arguments.dims):
        kernels = compiled_kernels(capability, getattr(torch, dtype), dim)
        shared, spilled = max(kernel.metadata.shared for kernel in kernels), max(map(spilled_bytes, kernels))
        fits = shared <= SHARED_BYTES[capability] and spilled <= MOST_SPILLED
        figures = f"{len(kernels)} kernels, at most {shared} bytes shared and {spilled} spilled"
        print(f"sm_{capability}, {dtype}, heads of {dim}: {figures}{'' if fits else ': TOO MUCH'}", flush=True)
        failed |= not fits
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
