"""Every method through every interface, at sizes that nothing was tuned to."""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

import kattn
from bench.synthetic import CASES, runners_for
from bench.timing import heading, race, row
from kattn.data import files
from kattn.measuring import samples
from kattn.measuring.copies import twin

CPU, ROOT = torch.device("cpu"), Path(__file__).parents[2]
_SHAPES = [  # batch, heads, tokens, head size, dtype, share of padding
    (1, 3, 5003, 128, "float32", 0),
    (64, 2, 777, 32, "float32", 0),
    (4, 4, 2049, 48, "float32", 0.8),
    (1, 6, 3001, 64, "bfloat16", 0),
]
_CASES = [case for case in CASES if "refined" not in case]  # its speed needs a model's real activations
_ENCODER, _DECODER = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    parser.add_argument("--patience", type=float, default=0.3, help="seconds to spend on each timing")


def _function(arguments: argparse.Namespace) -> None:
    names = [
        f"{b} × {h} × {n:,} × {d}, {dtype}" + f", {pad:.0%} padded" * bool(pad) for b, h, n, d, dtype, pad in _SHAPES
    ]
    heading("Forward / training against SDPA with no mask (and against the peer)", CPU, ["method", *names])
    for case in arguments.cases:
        cells = []
        for batch, heads, length, dim, dtype, padding in _SHAPES:
            sizes = argparse.Namespace(batch=batch, heads=heads, dim=dim, dtype=dtype, padding=padding)
            vars(sizes).update(device=CPU, backend="auto", longest_sdpa=length)
            ratios: dict[str, list[str]] = {"sdpa": [], "peer": []}
            for training in (False, True):
                every, suffix = runners_for(sizes, *CASES[case], length, training), " padded" * bool(padding)
                runners = {"ours": every["ours" + suffix], "sdpa": every["sdpa"]}
                if "peer" in every and not CASES[case][1]:  # the causal peer needs many gigabytes at these sizes
                    runners["peer"] = every["peer" + suffix]
                seconds = race(runners, CPU, arguments.patience)
                for rival in ratios.keys() & seconds.keys():
                    ratios[rival].append(f"{seconds[rival] / seconds['ours']:.1f}")
            cells.append(" / ".join(ratios["sdpa"]) + f" ({' / '.join(ratios['peer'])})" * bool(ratios["peer"]))
        row([case, *cells])


def _layer(arguments: argparse.Namespace) -> None:
    shapes = [(1, 5003), (64, 301)]
    names = [f"{batch} × {length:,}" for batch, length in shapes]
    heading("A layer of 6 heads of 64, forward and backward, against one on SDPA", CPU, ["method", *names])

    def step(layer: nn.Module, x: torch.Tensor, is_causal: bool) -> None:
        with kattn.backend("torch" if layer.mechanism.method.is_exact else "auto"):
            layer(x, is_causal=is_causal)[0].sum().backward()

    for case in arguments.cases:
        (method, is_causal), cells = CASES[case], []
        for shape in shapes:
            x, layers = torch.randn(*shape, 384), {m: kattn.Attention(384, 6, m) for m in (method, "exact")}
            runners = {name: functools.partial(step, layer, x, is_causal) for name, layer in layers.items()}
            seconds = race(runners, CPU, arguments.patience)
            cells.append(f"{seconds['exact'] / seconds[method]:.2f}×")
        row([case, *cells])


@torch.no_grad()
def _model(arguments: argparse.Namespace) -> None:
    heading("Converted against stock, on 5,003 tokens; `generate` adds 16", CPU, ["model", "call", "method", "speed"])
    for name, methods in ((_ENCODER, ("refined", "performer", "nystrom")), (_DECODER, ("refined", "performer"))):
        model = samples.load_model(name)
        ids = samples.text_windows(samples.load_tokenizer(name), files.builtin_text(), 5003)[0]["input_ids"]
        with warnings.catch_warnings(action="ignore"):
            rivals = {"stock": model} | {method: kattn.convert(twin(model), method) for method in methods}
        call = "generate" if name == _DECODER else "forward"
        runners = {key: functools.partial(_CALLS[call], rival, ids) for key, rival in rivals.items()}
        seconds = race(runners, CPU, arguments.patience)
        for method in methods:
            row([name, call, method, f"{seconds['stock'] / seconds[method]:.2f}×"])


_CALLS: dict[str, Any] = {
    "forward": lambda model, ids: model.base_model(ids),
    "generate": lambda model, ids: model.generate(ids, max_new_tokens=16, min_new_tokens=16, pad_token_id=0),
}


def _command(arguments: argparse.Namespace) -> None:
    heading("Commands, with the model already downloaded", CPU, ["command", "seconds"])
    commands = [
        "--help",
        f"convert {_DECODER} --output DIR",
        f"measure {_DECODER} --length 1001",
        "train configs/smoke.toml --output DIR",
        f"distill {_DECODER} --data docs/*.md --length 501 --steps 5 --output DIR",
    ]
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder:

        def run(command: list[str]) -> None:
            words = [os.path.join(folder, str(next(numbers))) if word == "DIR" else word for word in command]
            subprocess.run([sys.executable, *words], cwd=ROOT, check=True, capture_output=True)

        for command in [["-c", "import kattn"], *(["-m", "kattn", *line.split()] for line in commands)]:
            seconds = race({"": functools.partial(run, command)}, CPU, arguments.patience)[""]
            row([f"`{' '.join(command[1:])}`", f"{seconds:.2f}"])


_PARTS = {"function": _function, "layer": _layer, "model": _model, "command": _command}


def run(arguments: argparse.Namespace) -> None:
    for part in arguments.parts:
        _PARTS[part](arguments)
