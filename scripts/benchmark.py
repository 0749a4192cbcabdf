"""Time kattn beside SDPA and its peers, in one run. Prints Markdown tables.

The peers are an extra: pip install ".[bench]". Without them their columns stay empty.
"""

import argparse
import sys

import torch
from bench import (
    activations,
    cache,
    decoding,
    distilled,
    exact,
    kernels,
    listops,
    options,
    sweep,
    synthetic,
    tiles,
    training,
    worst_cases,
)

SUITES = {
    "synthetic": synthetic,
    "sweep": sweep,
    "activations": activations,
    "tiles": tiles,
    "exact": exact,
    "cache": cache,
    "worst-cases": worst_cases,
    "training": training,
    "listops": listops,
    "options": options,
    "kernels": kernels,
    "decoding": decoding,
    "distilled": distilled,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = parser.add_subparsers(required=True)
    for name, suite in SUITES.items():
        own = suites.add_parser(name, help=suite.__doc__, description=suite.__doc__)
        suite.add_options(own)
        own.set_defaults(run=suite.run)
    given = sys.argv[1:]
    arguments = parser.parse_args(given if given and given[0] in (*SUITES, "-h", "--help") else ["synthetic", *given])
    torch.manual_seed(0)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
