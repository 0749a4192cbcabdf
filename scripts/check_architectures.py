"""Build every architecture that transformers registers at a tiny size, and compare it with its conversions.

Each is run padded, at 40 and 600 tokens, forward and through `generate`, in a process of its own with limits on its
time and memory. A second run with the same --results goes on where the first stopped. Linux only.
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch a backbone

import torch
import transformers
from architectures import compare, tiny


def _limited(kind: str, seconds: int, gigabytes: float, pipe: Any) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + int(gigabytes * 2**30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    try:
        pipe.send(compare.check(kind))
    except Exception as error:
        pipe.send({"outcome": "crashed", "why": repr(error)})


def guarded(kind: str, seconds: int, gigabytes: float) -> dict[str, Any]:
    """`compare.check` in a child process. If that hits a limit, the architecture counts as untested."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_limited, args=(kind, seconds, gigabytes, theirs))
    child.start()
    theirs.close()
    try:
        result = ours.recv() if ours.poll(10 * seconds) else None
    except EOFError:
        result = None
    child.kill()
    child.join()
    return result or {"outcome": "untested", "why": f"over its limits, with exit code {child.exitcode}"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types to check afresh; by default all that have no result yet")
    parser.add_argument("--results", type=Path, default=Path("architectures.jsonl"))
    parser.add_argument("--seconds", type=int, default=8, help="of processor time for each")
    parser.add_argument("--gigabytes", type=float, default=3, help="for each")
    arguments = parser.parse_args()
    classes = tiny.model_classes()
    if unknown := set(arguments.types) - set(classes):
        parser.error(f"transformers registers no {', '.join(sorted(unknown))}")
    lines = arguments.results.read_text().splitlines() if arguments.results.exists() else []
    results = {x["type"]: x for x in map(json.loads, lines) if x["transformers"] == transformers.__version__}

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    compare.check("llama")  # so that the children find everything imported
    gc.freeze()  # and do not copy it all by walking it
    for kind in arguments.types or [kind for kind in classes if kind not in results]:
        start = sum(os.times()[:4])
        result = guarded(kind, arguments.seconds, arguments.gigabytes)
        seconds = round(sum(os.times()[:4]) - start, 2)
        results[kind] = {"type": kind, "transformers": transformers.__version__, "seconds": seconds, **result}
        with arguments.results.open("a") as file:
            print(json.dumps(results[kind]), file=file)
        print(kind, result["outcome"], result.get("why", "")[:160].replace("\n", " "), flush=True)

    found = results.values()
    print(f"\ntransformers {transformers.__version__}, {sum(x['seconds'] for x in found) / 60:.1f} minutes")
    counts = Counter(x["outcome"] for x in found)
    for outcome in ("equal", "refused", "untested", *compare.FAILURES):
        print(f"{counts[outcome]:5} {outcome}")
    equal = [x for x in found if x["outcome"] == "equal"]
    print(f"Of those equal, {sum(x['approximated'] for x in equal)} took the approximating route", end=" ")
    print(f"and {sum(any('generate' in run for run in x['runs']) for x in equal)} generated.")
    return int(any(counts[outcome] for outcome in compare.FAILURES))


if __name__ == "__main__":
    sys.exit(main())
