"""Check the kernels that FlexAttention makes for a GPU, with none: forward and backward, in Triton's interpreter.

With --compile, build them for a card instead, and check their shared memory, spills and tiles.
"""

import argparse
import itertools
import os
import sys
import warnings
from unittest import mock

import torch

import kattn

METHOD = kattn.Refined(0.15, fallback=False, chunk=64)


def results(tensors: list[torch.Tensor], is_causal: bool, *, on_kernels: bool) -> list[torch.Tensor]:
    """The output and the gradients, with some padding."""
    leaves = [x.clone().requires_grad_() for x in tensors]
    mask = (torch.arange(leaves[0].shape[2]) % 50 > 0).expand(len(leaves[0]), -1)
    with mock.patch("kattn.backends.flex.supports", lambda name, *_, **__: on_kernels and name in ("sparse", "votes")):
        out = kattn.attention(*leaves, METHOD, is_causal=is_causal, key_mask=mask, backend="flex")
    return [out.detach(), *torch.autograd.grad(out, leaves, tensors[0].flip(2))]


def interpret() -> bool:
    worst = 0.0
    for is_causal, length in ((True, 530), (False, 600), (False, 2200)):  # the last has two tiles of landmarks
        topics = (torch.arange(length) // 64 + torch.randint(2, (length,))) % 6
        shapes = [(2, heads, length, 24) for heads in (1 + (length < 1000), 1, 1)]
        tensors = [torch.randn(shape)[:, :, topics] + 0.2 * torch.randn(shape) for shape in shapes]
        pairs = zip(*(results(tensors, is_causal, on_kernels=on_kernels) for on_kernels in (True, False)))
        errors = [float(((ours - plain).norm() / plain.norm()).nan_to_num(1)) for ours, plain in pairs]
        print(f"{length} tokens, is_causal={is_causal}: errors", *(f"{x:.0e}" for x in errors), flush=True)
        worst = max(worst, *errors)
    return worst < 1e-5


def build(capability: int, dtypes: list[str], dims: list[int]) -> bool:
    from cardless.limits import compiling, fit

    from kattn.backends.torch import votes

    fits = True
    for dtype, dim in itertools.product(dtypes, dims):
        # Nothing is launched, so the vote must come from elsewhere.
        with compiling(capability) as found, mock.patch("kattn.backends.flex.votes.vote", votes.vote):
            results(list(torch.randn(3, 2, 1, 2200, dim, dtype=getattr(torch, dtype))), True, on_kernels=True)
        fits &= fit(f"{dtype}, heads of {dim}", list(found.values()), capability)
    return fits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", type=int, metavar="CAPABILITY", help="such as 90")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128])
    arguments = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "0" if arguments.compile else "1"  # before Triton is imported
    from cardless.inductor import as_on_a_gpu

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    as_on_a_gpu(arguments.compile or 90, interpreted=not arguments.compile)
    return not (build(arguments.compile, arguments.dtypes, arguments.dims) if arguments.compile else interpret())


if __name__ == "__main__":
    sys.exit(main())
