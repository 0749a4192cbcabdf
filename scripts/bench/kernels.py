"""The feature maps on Fashion-MNIST, beside scikit-learn's. Both get float32 and the RBF kernel."""

import argparse
import functools
import gzip
import resource
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import kattn
from bench.timing import heading, race, row
from kattn.approx.landmarks import CHOICES
from kattn.approx.projections import PROJECTIONS

CPU, SEEDS, SIZES = torch.device("cpu"), range(5), (64, 256, 1024)
_PAIRS = {"RandomFourierFeatures": "RBFSampler", "NystromFeatures": "Nystroem"}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=["errors", "convergence", "speed", "accuracy", "stream"])
    parser.add_argument("folder", type=Path, help="with train-images-idx3-ubyte.gz and the like")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="for errors and convergence")


class _Bench:
    def __init__(self, folder: Path) -> None:
        def read(name: str, header: int) -> Any:
            return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

        sets = ("train", "t10k")
        self.train, self.test = (read(f"{name}-images-idx3", 16).reshape(-1, 784) / np.float32(255) for name in sets)
        self.labels, self.test_labels = (read(f"{name}-labels-idx1", 8) for name in sets)
        self.gamma = float(1 / (784 * self.train.var()))

    def make(self, name: str, size: int, seed: int, **options: Any) -> Any:
        if name in _PAIRS:
            return getattr(kattn, name)(size, **{"gamma": self.gamma, "seed": seed} | options)
        from sklearn import kernel_approximation

        return getattr(kernel_approximation, name)(n_components=size, gamma=self.gamma, random_state=seed)

    @functools.cached_property
    def kernel(self) -> Any:
        rows = torch.from_numpy(self.test[:1000]).double()
        return (torch.cdist(rows, rows).square() * -self.gamma).exp()

    def error(self, name: str, size: int, seeds: Any = SEEDS, **options: Any) -> float:
        """Relative, in the Frobenius norm, among 1,000 test images."""
        maps = (self.make(name, size, seed, **options).fit(self.train) for seed in seeds)
        features = (torch.from_numpy(each.transform(self.test[:1000])) for each in maps)
        return fmean(float((x @ x.T - self.kernel).norm() / self.kernel.norm()) for x in features)


def _errors(bench: _Bench, plot: Path | None) -> None:
    fourier = {kind: {"projection": kind} for kind in PROJECTIONS}
    fourier["gaussian, phases"] = {"projection": "gaussian", "form": "phases"}
    variants = {"RandomFourierFeatures": fourier, "NystromFeatures": {kind: {"landmarks": kind} for kind in CHOICES}}
    heading("Kernel error; five seeds, or one for the slow landmarks", CPU, ["map", *map(str, SIZES)])
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (name, peer) in zip(figure.subplots(1, 2), _PAIRS.items()):
        curves = {peer: [bench.error(peer, size) for size in SIZES]}
        for label, options in variants[name].items():
            seeds = SEEDS if label in (*fourier, "kmeans", "uniform") else [0]
            curves[label] = [bench.error(name, size, seeds, **options) for size in SIZES]
        for label, curve in curves.items():
            row([label, *(f"{error:.4f}" for error in curve)])
            axes.loglog(SIZES, curve, "k.--" if label == peer else ".-", label=label)
        axes.set(title=name, xlabel="components", ylabel="relative error of the kernel")
        axes.set_xticks(SIZES, map(str, SIZES))
        axes.set_xticks([], minor=True)
        axes.legend(fontsize=8)
    if plot:
        figure.savefig(plot, dpi=100)


def _convergence(bench: _Bench, plot: Path | None) -> None:
    """In few dimensions, where dependent draws should win."""
    images = torch.from_numpy(bench.test[:200]).double()
    left, values, _ = torch.linalg.svd(images - images.mean(0), full_matrices=False)
    rows, sizes = left[:, :8] * values[:8], (*SIZES, 4096)
    kernel = (torch.cdist(rows, rows).square() * -bench.gamma).exp()
    heading("Error on 8 principal components; 40 seeds", CPU, ["projection", *map(str, sizes), "their mean at 64"])
    figure = Figure(figsize=(5.5, 4), layout="constrained")
    axes = figure.subplots()
    for kind in PROJECTIONS:
        maps = [[bench.make("RandomFourierFeatures", n, seed, projection=kind) for seed in range(40)] for n in sizes]
        wrong = torch.stack([(x := m.fit_transform(rows)) @ x.T - kernel for group in maps for m in group])
        wrong = wrong.unflatten(0, (len(sizes), -1)) / kernel.norm()
        curve = wrong.square().sum((2, 3)).mean(1).sqrt().tolist()
        row([kind, *(f"{error:.4f}" for error in curve), f"{wrong[0].mean(0).norm():.4f}"])
        axes.loglog(sizes, curve, ".-", label=kind)
    axes.loglog(sizes, [size**-0.5 for size in sizes], "k:", label="1/√D")
    axes.set(xlabel="components D", ylabel="relative error of the kernel")
    axes.legend(fontsize=8)
    if plot:
        figure.savefig(plot, dpi=100)


def _speed(bench: _Bench, _: Any) -> None:
    columns = ["peer", "components", "error", "seconds", "kattn's components", "error", "seconds", "vs peer"]
    heading("Fitting and transforming 60,000 images, at no more than the peer's error", CPU, columns)
    for name, peer in _PAIRS.items():
        for size in SIZES[1:]:
            target = bench.error(peer, size)
            ours, error = next(
                (n, error) for n in range(size // 4, 2 * size, size // 16) if (error := bench.error(name, n)) <= target
            )
            maps = {peer: bench.make(peer, size, 0), name: bench.make(name, ours, 0)}
            seconds = race({key: functools.partial(x.fit_transform, bench.train) for key, x in maps.items()}, CPU, 2)
            figures = [f"{target:.4f}", f"{seconds[peer]:.2f}", ours, f"{error:.4f}", f"{seconds[name]:.2f}"]
            row([peer, size, *figures, f"{seconds[peer] / seconds[name]:.2f}×"])


def _accuracy(bench: _Bench, _: Any) -> None:
    from sklearn.linear_model import RidgeClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import SVC

    def score(model: Any) -> float:
        return model.fit(bench.train[:10_000], bench.labels[:10_000]).score(bench.test[:5000], bench.test_labels[:5000])

    heading("Trained on 10,000 images and tested on 5,000; ridge on 1,024 components", CPU, ["model", "accuracy"])
    row(["exact RBF SVM", f"{score(SVC(C=10, gamma=bench.gamma)):.1%}"])
    for name in (*_PAIRS, *_PAIRS.values()):
        models = (make_pipeline(bench.make(name, 1024, seed), RidgeClassifier(0.1)) for seed in SEEDS)
        row([name, f"{fmean(map(score, models)):.1%}"])


def _stream(bench: _Bench, _: Any) -> None:
    heading("A million rows in batches of 10,000, 512 components", CPU, ["map", "seconds", "peak GB of the process"])
    for name in _PAIRS:
        start, feature_map = time.perf_counter(), bench.make(name, 512, 0).fit(bench.train)
        for n in range(100):
            feature_map.transform(bench.train[n % 6 * 10_000 :][:10_000])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        row([name, f"{time.perf_counter() - start:.1f}", f"{peak:.2f}"])


def run(arguments: argparse.Namespace) -> None:
    parts = {"errors": _errors, "convergence": _convergence, "speed": _speed, "accuracy": _accuracy, "stream": _stream}
    parts[arguments.part](_Bench(arguments.folder), arguments.plot)
