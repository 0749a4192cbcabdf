"""Test the Numba kernels at each vector width that this processor can run, and compile them for the others."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding

# By lanes: an x86 processor and its features. Four lanes stand in for ARM, and use no instruction of x86's own.
TARGETS = {
    16: ("skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx2,+fma"),
    8: ("haswell", "+avx2,+fma"),
    4: ("nehalem", "+sse4.2"),
}
TESTS = [
    "tests/test_ops.py",
    "tests/test_numba.py",
    *(f"tests/methods/test_{name}.py" for name in ("refined", "performer", "contract")),
]
TESTS += ["tests/methods/test_window.py"]
CHOSEN = "numba and (each_backend or window or head_sizes or later_nan or the_reference or the_paper) and not cuda"
COMPILE_ONLY = """
import torch, kattn
from kattn.backends.numba import launching
launching._in_parallel = lambda *_: None
from kattn.backends.numba import attend, groups, inverse, linear, nearest, scan, tables, tree
from kattn.backends.index import Metric
x, ones = torch.zeros(1, 1, 64, 16), torch.ones(1, 1, 64)
attend.forward(x, x, x, None, 1.0, False)
attend.forward(x, x, x, None, 1.0, True)
attend.backward(x, x, x, None, x, ones, x, ones, 1.0, False, [])
scan.forward(x, x, x, x[0, 0], ones, x, ones, 1.0)
linear.forward(x[0], x[0], None)
nearest.forward(x[0], x[0], ones[0])
inverse.forward(x[0, :, :16], x[0, :, :16], 1)
groups.means(x, ones[0], 2), groups.extremes(x, None)
tables.Table(x[0], x[0]).read()
state = kattn.CausalState()
for _ in range(2):
    kattn.attention(*[x[:, :, :1]] * 3, "window", is_causal=True, state=state)
tree.cluster(x[0], x[0], Metric(x[0, :, 0], x[0, :, :16], x[0, :, 0], ones[0, :, 0]))
"""


def check(lanes: int) -> bool:
    name, features = TARGETS[lanes]
    can_run = set(features.split(",")) <= set(binding.get_host_cpu_features().flatten().split(","))
    command = (
        ["-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS, "-k", CHOSEN] if can_run else ["-c", COMPILE_ONLY]
    )
    settings = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *command], env=settings, capture_output=True, text=True)
    verdict = done.stdout[-4000:] + done.stderr[-4000:] if done.returncode else "tested" if can_run else "compiled"
    print(f"{lanes} lanes: {verdict}", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    if not binding.get_process_triple().startswith("x86_64"):
        sys.exit(print("Only this processor's own width can be built here, and pytest covers it."))
    with ThreadPoolExecutor(2) as pool:
        sys.exit(int(not all(list(pool.map(check, [int(lanes) for lanes in sys.argv[1:]] or TARGETS)))))
