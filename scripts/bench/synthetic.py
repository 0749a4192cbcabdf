"""The methods on random tensors. Only Refined's speed depends on the contents; it gets tokens around 256 topics."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kattn
from bench.peers import peer_for, three_softmaxes
from bench.timing import heading, on_fastest_backend, race, row
from kattn.measuring.resources import peak_bytes

CASES = {
    "performer": (kattn.Performer(), False),
    "causal-performer": (kattn.Performer(), True),
    "nystrom": (kattn.Nystrom(), False),
    "windowed": (kattn.Performer(64, window=256), False),
    "causal-windowed": (kattn.Performer(64, window=256), True),
    "sampled": (kattn.Performer(map="sampled"), False),
    "kmeans": (kattn.Nystrom(choice="kmeans", solve="ridge"), False),
    "refined": (kattn.Refined(fallback=False), False),
    "causal-refined": (kattn.Refined(fallback=False), True),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--lengths", nargs="+", type=int, default=[256, 1024, 4096, 16_384, 65_536])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--padding", type=float, default=0.1, help="the share of each row, in the padded columns")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--longest-sdpa", type=int, default=16_384, help="on a CPU, skip SDPA beyond this length")
    parser.add_argument("--patience", type=float, default=1.0, help="seconds to spend on each timing")


def run(arguments: argparse.Namespace) -> None:
    title = f"Batch {arguments.batch}, {arguments.heads} heads of {arguments.dim}, {arguments.dtype}"
    columns = [
        "method",
        "tokens",
        "pass",
        "ms",
        "vs SDPA",
        "vs peer",
        "vs plain torch",
        f"{arguments.padding:.0%} padded: time",
        "vs peer",
        "peak MB",
        "peer's",
        "SDPA's",
    ]
    heading(title, arguments.device, columns)
    for case, training, length in itertools.product(arguments.cases, (False, True), arguments.lengths):
        runners = runners_for(arguments, *CASES[case], length, training)
        seconds = race(runners, arguments.device, arguments.patience)

        def ratio(slow: str, fast: str, seconds: dict[str, float] = seconds) -> str:
            return (
                f"{seconds[slow] / seconds[fast]:.{1 if seconds[slow] > 3 * seconds[fast] else 2}f}×"
                if slow in seconds
                else ""
            )

        peaks = [
            f"{peak_bytes(runners[n], arguments.device) / 1e6:.1f}" if n in runners else ""
            for n in ("ours", "peer", "sdpa")
        ]
        speeds = [
            ratio("sdpa", "ours"),
            ratio("peer", "ours"),
            ratio("plain", "ours"),
            ratio("ours padded", "ours"),
            ratio("peer padded", "ours padded"),
        ]
        row(
            [
                case,
                f"{length:,}",
                "training" if training else "forward",
                f"{seconds['ours'] * 1e3:.2f}",
                *speeds,
                *peaks,
            ]
        )


def runners_for(
    arguments: argparse.Namespace, method: kattn.Method, is_causal: bool, length: int, training: bool
) -> dict[str, Callable[[], Any]]:
    shape, device = (arguments.batch, arguments.heads, length, arguments.dim), arguments.device
    *tensors, grad = (torch.randn(shape, device=device, dtype=getattr(torch, arguments.dtype)) for _ in range(4))
    if isinstance(method, kattn.Refined):
        topics = torch.randint(min(256, length), (length,), device=device)
        tensors = [x[:, :, topics] + 0.3 * torch.randn_like(x) for x in tensors]
    inputs = tuple(x.requires_grad_(training) for x in tensors)

    def step(forward: Callable[[], Tensor], leaves: tuple[Tensor, ...] = inputs) -> Callable[[], Any]:
        return (lambda: torch.autograd.grad(forward(), leaves, grad)) if training else forward

    runners = {}
    padding = (torch.arange(length, device=device) < (1 - arguments.padding) * length).expand(arguments.batch, -1)
    for suffix, mask in (("", None), (" padded", padding)):
        options = {"key_mask": mask, "query_mask": mask, "is_causal": is_causal, "backend": arguments.backend}
        runners["ours" + suffix] = step(functools.partial(kattn.attention, *inputs, method, **options))
        if str(method) == method.name and (peer := peer_for(method, inputs, mask, is_causal)):
            runners["peer" + suffix] = step(peer.run, peer.inputs)
    if method == kattn.Nystrom() and length % method.landmarks == 0:
        runners["plain"] = step(functools.partial(three_softmaxes, *inputs, method))
    if length <= arguments.longest_sdpa or device.type != "cpu":
        sdpa = step(functools.partial(F.scaled_dot_product_attention, *inputs, is_causal=is_causal))
        runners["sdpa"] = on_fastest_backend(sdpa, device)
    return runners
