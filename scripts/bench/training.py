"""A whole training step of the Long Range Arena model: on kattn's layer, on each peer's, and on SDPA."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import kattn
from bench.timing import heading, race, row
from kattn.models.transformer import KattnConfig, KattnForSequenceClassification

_CONV = 35


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 4096])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--patience", type=float, default=6.0, help="seconds to spend on each timing")


class _PeerLayer(nn.Module):
    def __init__(self, method: str, config: KattnConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        if method == "performer":
            from performer_pytorch import SelfAttention

            self.layer = SelfAttention(width, heads=heads, dim_head=width // heads, nb_features=256)
        else:
            from nystrom_attention import NystromAttention

            self.layer = NystromAttention(width, width // heads, heads, num_landmarks=64, residual_conv_kernel=_CONV)

    def forward(self, x: Tensor, key_mask: Tensor | None, **_: Any) -> tuple[Tensor, None]:
        return self.layer(x, mask=key_mask), None


def _step(method: str, ids: Tensor, *, peer: bool = False) -> Callable[[], Any]:
    config = KattnConfig(method=method, max_position_embeddings=ids.shape[1], conv_kernel=_CONV * (method == "nystrom"))
    model = KattnForSequenceClassification(config)
    for block in model.layers if peer else ():
        block.attention = _PeerLayer(method, config)
    optimizer = torch.optim.AdamW(model.to(ids.device).train().parameters(), lr=1e-4)

    def step() -> None:
        with kattn.backend("torch" if method == "exact" else "auto"):  # the baseline is SDPA
            model(ids, labels=ids[:, 0] % 2).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run(arguments: argparse.Namespace) -> None:
    heading(
        f"A training step, batch {arguments.batch}, float32",
        arguments.device,
        ["method", "tokens", "ms", "vs peer", "vs SDPA"],
    )
    peers = {"performer": "performer_pytorch", "nystrom": "nystrom_attention"}
    for length in arguments.lengths:
        ids = torch.randint(1, 257, (arguments.batch, length), device=arguments.device)
        runners = {method: _step(method, ids) for method in ("exact", *peers)}
        runners |= {
            name: _step(method, ids, peer=True) for method, name in peers.items() if importlib.util.find_spec(name)
        }
        seconds = race(runners, arguments.device, arguments.patience)
        for method, name in peers.items():
            ratios = [
                f"{seconds[other] / seconds[method]:.2f}×" if other in seconds else "" for other in (name, "exact")
            ]
            row([method, f"{length:,}", f"{seconds[method] * 1e3:.0f}", *ratios])
