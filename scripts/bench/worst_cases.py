"""Refined where it has nothing to gain: noise, lengths just past its thresholds, and short padded batches."""

import argparse
import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import kattn
from bench.timing import heading, race, row
from kattn.measuring import samples
from kattn.measuring.copies import twin

CPU = torch.device("cpu")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 1024, 1100, 2048, 3100, 8192])
    parser.add_argument("--models", nargs="*", default=["google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M"])


def _inputs(kind: str, length: int) -> list[Tensor]:
    tensors = [torch.randn(1, 8, length, 64) for _ in range(3)]
    if kind == "noisy clusters":  # enough structure to try clustering, too little for it to pay
        tensors[1] += 0.9 * torch.randn(1, 8, 16, 64)[:, :, torch.randint(16, (length,))]
    return tensors


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    heading("Speed against SDPA; 8 heads of 64, float32", CPU, ["input", *(f"{n:,}" for n in arguments.lengths)])
    for kind in ("noise", "noisy clusters"):
        for is_causal in (False, True):
            cells = []
            for length in arguments.lengths:
                tensors = _inputs(kind, length)
                ours = functools.partial(kattn.attention, *tensors, kattn.Refined(), is_causal=is_causal)
                sdpa = functools.partial(F.scaled_dot_product_attention, *tensors, is_causal=is_causal)
                seconds = race({"ours": ours, "sdpa": sdpa}, CPU)
                cells.append(f"{seconds['sdpa'] / seconds['ours']:.2f}×")
            row([kind + ", causal" * is_causal, *cells])

    heading("A batch of 16 padded texts of up to 128 tokens", CPU, ["model", "converted against stock"])
    for name in arguments.models:
        model = samples.load_model(name).base_model
        batch = {
            "input_ids": torch.randint(1000, (16, 128)),
            "attention_mask": torch.arange(128) < torch.randint(8, 129, (16, 1)),
        }
        models = {"stock": model, "ours": kattn.convert(twin(model))}
        seconds = race({key: functools.partial(m, **batch) for key, m in models.items()}, CPU, patience=6)
        row([name, f"{seconds['stock'] / seconds['ours']:.2f}×"])
