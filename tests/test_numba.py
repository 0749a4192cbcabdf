"""The Numba backend in the places where it has to run. Its results are tested with the contract and the primitives."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kattn
from kattn.backends.numba import launching
from tests.support import assert_near, clustered


def long_call(causal, **shape):
    torch.manual_seed(0)
    tensors = clustered(3300, **{"batch": 1, "heads": 4, "kv_heads": 2, "topics": 9} | shape)
    return lambda method="refined": kattn.attention(*tensors, method, is_causal=causal)


def python(code):
    return subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=120)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("dim", "value_dim"), [(16, 16), (48, 20), (96, 128), (256, 256)])
def test_head_sizes(causal, dim, value_dim):
    run = long_call(causal, dim=dim, value_dim=value_dim)
    assert_near(run(), run("exact"), 0.045)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("pool", ["openmp", "threads"])
def test_results_do_not_depend_on_the_threads(causal, pool, threads, monkeypatch):
    if pool == "threads":
        monkeypatch.setattr(launching, "_openmp", lambda: None)
    run, outs = long_call(causal), []
    for count in (1, 2, 3):
        threads(count)
        outs.append(run())
    assert_near(outs[1], outs[0], 1e-6)
    assert_near(outs[2], outs[0], 1e-6)


def test_calls_from_several_threads_at_once():
    runs = [long_call(causal) for causal in (False, True, False, True)]
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(out, run()) for out, run in zip(pool.map(lambda run: run(), runs), runs))


@pytest.mark.parametrize("causal", [False, True])
def test_under_torch_compile(causal):
    tensors = clustered(3300, batch=1)
    compiled = torch.compile(lambda *x: kattn.attention(*x, kattn.Refined(), is_causal=causal) * 2, backend="aot_eager")
    assert_near(compiled(*tensors), kattn.attention(*tensors, "refined", is_causal=causal) * 2)


def test_a_later_nan_reaches_no_earlier_output():
    tensors = clustered(3300, batch=1)
    for method, cut in (
        ("refined", 1000),
        ("refined", 2290),
        ("exact", 2290),
        ("performer:features=0,window=99", 2290),
    ):
        expected = kattn.attention(*tensors, method, is_causal=True)
        for spoilt in (1, 2):
            changed = [
                x.index_fill(2, torch.tensor([cut]), torch.nan) if n == spoilt else x for n, x in enumerate(tensors)
            ]
            out = kattn.attention(*changed, method, is_causal=True)
            assert torch.equal(out[:, :, :cut], expected[:, :, :cut])
            assert out[:, :, cut].isnan().all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_short_inputs_load_nothing_and_a_forked_child_works():
    long_call(True)()  # so that the kernels are on disk
    done = python("""
        import os, sys, torch, kattn
        torch.set_num_threads(2)
        x = torch.randn(1, 2, 3300, 16)
        for causal in (False, True):
            kattn.attention(*[x[:, :, :1024]] * 3, "refined", is_causal=causal, key_mask=torch.arange(1024)[None] > 5)
        assert "numba" not in sys.modules
        expected = kattn.attention(x, x, x, "refined", is_causal=True)
        if (child := os.fork()) == 0:
            os._exit(int(not torch.allclose(kattn.attention(x, x, x, "refined", is_causal=True), expected, atol=1e-5)))
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert done.returncode == 0, done.stderr
    assert "compiling" not in done.stderr


def test_a_kernel_runs_and_says_why_where_nothing_can_be_cached(caplog):
    names = {}
    exec("from kattn.backends.numba.vectors import ints\ndef fill(counter, scratch, out): ints(out)[0] = 7", names)
    launching._announce.cache_clear()
    out = torch.zeros(1, dtype=torch.int32)
    launching.Kernel(names["fill"])(1, 1, 1, out.data_ptr())  # with no source file, Numba finds no place for it
    assert out.item() == 7
    assert "compiling" in caplog.text
