"""A sequence split across three gloo processes, which this file starts by running itself."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import kattn
from tests.support import assert_near, gaussian, with_gradients

RANKS = 3
CASES = [("performer:features=16", False), ("performer:features=16", True), ("performer:map=elu", True)]
CASES += [("nystrom:landmarks=8", False), ("nystrom:landmarks=8,solve=ridge", False)]


def masks():
    positions = torch.arange(120)
    yield None
    yield torch.stack([positions < 30, torch.rand(120) > 0.3])
    yield torch.stack([positions % 25 == 0, positions < 0])  # fewer keys than landmarks, and none


def joined(run, tensors, mask, edges, dim):
    """This rank's outputs put among zeros, so that the sum over ranks is the whole."""
    mine = slice(*edges[dist.get_rank() : dist.get_rank() + 2])
    out = run(
        *(x[(slice(None),) * dim + (mine,)] for x in tensors), None if mask is None else mask[:, mine], dist.group.WORLD
    )
    return torch.nn.functional.pad(out, (0, 0, mine.start, 120 - mine.stop))


def compare(run, tensors, mask, edges, dim):
    whole = with_gradients(lambda *x: run(*x, mask, None), tensors)
    for ours, theirs in zip(with_gradients(lambda *x: joined(run, x, mask, edges, dim), tensors), whole):
        dist.all_reduce(ours := ours.contiguous())
        assert_near(ours, theirs, 1e-4)


def equal_results():
    for method, causal in CASES:
        layer = kattn.Attention(16, 2, method, rope=True, conv_kernel=7)

        def function(query, key, value, mask, group, method=method, causal=causal):
            return kattn.attention(query, key, value, method, key_mask=mask, is_causal=causal, group=group)

        def through_layer(x, mask, group, layer=layer, causal=causal):
            return layer(x, key_mask=mask, is_causal=causal, group=group)[0]

        for edges in ([0, 70, 72, 120], [0, 0, 119, 120]):
            for mask in masks():
                compare(function, gaussian(120, heads=4, kv_heads=2), mask, edges, 2)
                compare(through_layer, [torch.randn(2, 120, 16)], mask, edges, 1)


def constant_traffic():
    gather, sent = dist.all_gather, []
    dist.all_gather = lambda every, x, group: (sent.append(x.numel()), gather(every, x, group))
    for method, causal in CASES:
        totals = []
        for length in (50, 500):
            sent.clear()
            kattn.attention(*gaussian(length), method, is_causal=causal, group=dist.group.WORLD)
            totals.append(sum(sent))
        assert totals[0] == totals[1] > 0


def a_dead_rank():
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        kattn.attention(*gaussian(), "performer", group=dist.group.WORLD)


def test_results_traffic_and_a_dead_rank(tmp_path):
    command, root = [sys.executable, "-m", "tests.test_split", str(tmp_path / "store")], Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(RANKS)]
    try:
        assert [process.wait(200) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("method", ["exact", "refined", "performer:window=4", "nystrom:choice=kmeans"])
def test_other_methods_refuse(method):
    with pytest.raises(ValueError, match="split sequence"):
        kattn.attention(*gaussian(), method, group=object())


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    options = {"rank": int(sys.argv[2]), "world_size": RANKS, "timeout": datetime.timedelta(seconds=100)}
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", **options)
    equal_results()
    constant_traffic()
    dist.barrier()
    a_dead_rank()
    os._exit(0)  # the group is broken, and cannot be shut down in order
