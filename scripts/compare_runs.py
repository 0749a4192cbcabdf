"""A Markdown table of finished training runs on one task, and a plot of their curves."""

import argparse
from pathlib import Path

from bench.timing import row

from kattn.train.curves import plot_curves
from kattn.train.folder import Folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    runs = {path.name: Folder(path).read("metrics.json") for path in arguments.runs}
    first = next(iter(runs.values()))
    metric = "accuracy" if "accuracy" in first else "bits_per_byte"
    style = ".1%" if metric == "accuracy" else ".3f"
    row(["run", "steps", metric.replace("_", " "), "baseline", "attention error", "steps a second", "peak MB"])
    row(["---"] * 7)
    for name, run in runs.items():
        figures = [format(run[metric], style), format(run["baseline"], style), f"{run['attention_error']:.3f}"]
        row(
            [
                name,
                f"{run['history'][-1]['step']:,}",
                *figures,
                f"{run['steps_per_second']:.1f}",
                f"{(run['peak_bytes'] or 0) / 1e6:,.0f}",
            ]
        )
    if arguments.plot:
        plot_curves({name: run["history"] for name, run in runs.items()}, metric, first["baseline"], arguments.plot)


if __name__ == "__main__":
    main()
