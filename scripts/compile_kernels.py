"""Compile the Triton kernels for GPUs that need not be present, and check their shared memory, spills and tiles."""

import argparse
import itertools
import sys
from typing import Any
from unittest import mock

import torch
from cardless.limits import SHARED_BYTES, compiling, fit

import kattn
from kattn.backends.flex.tree import heights
from kattn.backends.flex.votes import vote
from kattn.backends.tiles import TILE, Quorum, Voters
from kattn.methods.refined.tuning import RUNGS

CASES = [(kattn.Performer(), False), (kattn.Performer(), True), (kattn.Nystrom(), False)]


def compiled_kernels(capability: int, dtype: torch.dtype, dim: int) -> list[Any]:
    """Those that the methods launch, forward and backward."""
    chosen = mock.patch("kattn.backends.triton.os", environ={"TRITON_INTERPRET": "1"})  # so that it takes CPU tensors
    with compiling(capability) as found, chosen:
        for method, is_causal in CASES:
            tensors = [torch.randn(1, heads, 2048, dim, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]
            kattn.attention(*tensors, method, is_causal=is_causal, backend="triton").sum().backward()
        tokens, reach = torch.zeros(1, TILE, dim, dtype=dtype), torch.ones(1, 1, dtype=torch.long)
        voters = Voters(tokens[None], *torch.zeros(3, 1, 1, TILE))
        for rungs, quorum in ((1, None), (RUNGS, Quorum(32, 1.0))):
            vote(voters, tokens, torch.zeros(1, 4, TILE), reach, torch.zeros(1, 1, rungs), quorum, 0.5)
        for room in (64, 2048):
            heights(torch.zeros(1, room, 2 * dim), torch.arange(room).view(1, 1, -1), reach[None])
    return list(found.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", nargs="+", type=int, choices=SHARED_BYTES, default=list(SHARED_BYTES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--dims", nargs="+", type=int, default=[32, 64, 128])
    arguments, failed = parser.parse_args(), False
    for capability, dtype, dim in itertools.product(arguments.capabilities, arguments.dtypes, arguments.dims):
        kernels = compiled_kernels(capability, getattr(torch, dtype), dim)
        failed |= not fit(f"{dtype}, heads of {dim}", kernels, capability)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
