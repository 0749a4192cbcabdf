"""Refined's route by tiles. `test_contract.py` and `test_refined.py` hold it to the promises of the other backends."""

import functools
import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

import kattn
from kattn.backends.flex import sparse as flex
from kattn.backends.tiles import TILE, Quorum, Voters
from kattn.backends.torch import sparse, tree, votes
from kattn.measuring.copies import twin
from kattn.measuring.reading import cache_argument
from kattn.methods.refined.tiles import reference
from tests.hf.models import build
from tests.support import assert_near, clustered, error, with_gradients

both_directions = pytest.mark.parametrize("causal", [False, True])
SMALL = kattn.Refined(0.1, fallback=False, chunk=128)


def tiled(*tensors, method=SMALL, **options):
    return kattn.attention(*tensors, method, backend="flex", **options)


def exact(*tensors, **options):
    return kattn.attention(*tensors, "exact", backend="torch", **options)


def tokens(length=1000, **shape):
    """Every tile of queries wants some of the tiles of keys, and not all."""
    return clustered(length, **{"batch": 1, "dim": 32, "topics": 8, "noise": 0.3, "local": True} | shape)


@both_directions
@pytest.mark.parametrize(("length", "tolerance"), [(1000, 0.2), (1471, 0.15)])
def test_equals_the_reference_forward_and_backward(length, tolerance, causal, device):
    tensors, method, usage = tokens(length, heads=1), kattn.Refined(tolerance, fallback=False, chunk=256), kattn.Usage()
    ours = with_gradients(
        lambda *x: tiled(*(y.to(device) for y in x), method=method, is_causal=causal, usage=usage).cpu(), tensors
    )
    expected = with_gradients(
        lambda *x: reference.attention(*(y[0, 0].double() for y in x), method, causal)[None, None], tensors
    )
    assert 5e-4 < error(expected[0], exact(*tensors, is_causal=causal)) < tolerance
    assert 0.1 < usage.key_share < 0.9
    for found, wanted in zip(ours, expected):
        assert_near(found, wanted, 3e-5)


@both_directions
def test_the_error_falls_with_the_tolerance(causal):
    tensors = clustered(2048, batch=1, heads=1, topics=30, noise=0.3, local=True)
    methods = [kattn.Refined(tolerance, fallback=False, chunk=256) for tolerance in (0.3, 0.03, 0.003)]
    errors = [error(tiled(*tensors, method=x, is_causal=causal), exact(*tensors, is_causal=causal)) for x in methods]
    assert errors[2] < 0.5 * errors[1] < 0.25 * errors[0]


def test_a_causal_query_gains_nothing_from_later_votes(device):
    query, key, value = tokens(heads=1, device=device)
    query[:, :, 832:] = query[:, :, 832, None].clone()
    greedy = query.clone()
    greedy[:, :, 850:] = query[:, :, :150]  # from the middle of a tile on, they ask about every topic
    counts = kattn.Usage(), kattn.Usage()
    outs = [tiled(x, key, value, is_causal=True, usage=usage) for x, usage in zip((query, greedy), counts)]
    assert counts[0].keys < counts[1].keys
    assert error(outs[0][:, :, 832:850], exact(query, key, value, is_causal=True)[:, :, 832:850]) > 1e-4
    assert (outs[0] - outs[1])[:, :, :850].abs().max() < 2e-6


@pytest.mark.parametrize("padded", [False, True])
def test_a_prompt_in_pieces_needs_no_state(padded, device):
    tensors = tokens(3000, batch=2, heads=4, kv_heads=1, local=False, device=device)
    mask = torch.ones(2, 3000, dtype=torch.bool, device=device)
    if padded:
        mask[0, :1100] = mask[0, 1500:1520] = mask[1, 2990:] = False
    state, truth = kattn.CausalState(), exact(*tensors, is_causal=True, key_mask=mask)
    for start, stop in ((0, 1000), (1000, 1900), (1900, 1901), (1901, 3000)):
        own, usage = [x[:, :, start:stop] for x in tensors], kattn.Usage()
        seen = [x[:, :, :stop] for x in tensors[1:]]
        out = tiled(own[0], *seen, is_causal=True, key_mask=mask[:, :stop], usage=usage)
        assert_near(tiled(*own, is_causal=True, key_mask=mask[:, start:stop], state=state), out)
        assert_near(out, truth[:, :, start:stop], 0.1)
        assert (usage.exact_share == 1) == (stop == start + 1)
    real = mask[0]
    alone = tiled(own[0][:1], *(x[:1, :, real] for x in tensors[1:]), is_causal=True)
    assert_near(out[:1], alone)
    changed = [torch.cat([x[:, :, :2500], x[:, :, 2500:].flip(2) * 9], 2) for x in tensors]
    assert_near(
        tiled(changed[0][:, :, 1901:], *changed[1:], is_causal=True, key_mask=mask)[:, :, :599], out[:, :, :599]
    )


@both_directions
def test_slabs_change_nothing(causal, monkeypatch):
    tensors, run = tokens(600, heads=2, kv_heads=1), functools.partial(tiled, is_causal=causal)
    expected = with_gradients(run, tensors)
    monkeypatch.setattr("kattn.methods.refined.tiles.attention._SLAB", 3)
    for ours, theirs in zip(with_gradients(run, tensors), expected):
        assert_near(ours, theirs)


@both_directions
def test_a_row_shorter_than_gpu_from_is_exact_whatever_its_padding(causal, device):
    tensors, method = tokens(1600, batch=2, heads=1, device=device), kattn.Refined(0.1, gpu_from=1500)
    mask = torch.arange(1600, device=device) < torch.tensor([[1499], [1500]], device=device)
    options = {"is_causal": causal, "key_mask": mask, "query_mask": mask}
    out, truth = tiled(*tensors, method=method, **options), exact(*tensors, **options)
    assert error(out[0], truth[0]) < 1e-5 < error(out[1], truth[1])
    with kattn.backend("flex"):
        assert [method.runs_exact(*[tensors[0][:, :, :n]] * 2, is_causal=causal) for n in (1499, 1500)] == [True, False]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.copies = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.copies += any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in arguments)
        if not (function.is_view or function.__name__.startswith(("clone", "_unsafe_view"))):
            self.names.append(function.__name__)
        return result


@pytest.mark.parametrize(("causal", "past"), [(False, 0), (True, 0), (True, 3000)])
def test_nothing_is_read_back_and_calls_do_not_grow_with_the_batch(causal, past, monkeypatch):
    """Meta tensors have no values to read. Each kernel is one launch."""

    def vote(voters, landmarks, terms, reach, thresholds, *_):
        return reach.new_empty(*thresholds.shape, landmarks.shape[1] // 2, dtype=torch.int8), voters.unusual

    def compiled(query, key, value, *_):
        return query.clone(), query[..., 0].float()

    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    monkeypatch.setattr(votes, "vote", vote)
    monkeypatch.setattr(tree, "heights", lambda points, members, _: members.float())
    monkeypatch.setattr(flex, "_compiled", lambda trains: compiled)
    monkeypatch.setattr(sparse, "attend", flex.attend)

    def calls(batch, heads, length):
        query = torch.empty(batch, 2 * heads, length, 64, device="meta", dtype=torch.bfloat16)
        key = query.new_empty(batch, heads, past + length, 64)
        mask = torch.empty(batch, past + length, device="meta", dtype=torch.bool)
        with Calls() as seen:
            tiled(query, key, key, method="refined", is_causal=causal, key_mask=mask)
        assert seen.copies == 0
        return len(seen.names)

    assert calls(2, 2, 9000) == calls(7, 16, 9000) > calls(2, 2, 72_000) / 1.4


@pytest.mark.skipif(not shutil.which("g++"), reason="FlexAttention needs a compiler on a CPU")
def test_compiled_flex_attention_follows_the_lists(monkeypatch):
    """On a CPU it gives no log-sum-exp, so that comes from the plain kernel; and it takes few dynamic sizes."""
    plain = sparse.attend
    monkeypatch.setattr(sparse, "attend", lambda *x: (flex.run(*x, with_lse=False)[0], plain(*x)[1]))
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda *_: None)
    monkeypatch.setitem(flex._DYNAMO, "automatic_dynamic_shapes", False)
    tensors, method = tokens(2500), kattn.Refined(0.1, fallback=False, chunk=256)
    expected = reference.attention(*(x[0, 1].double() for x in tensors), method, True)
    assert error(expected, exact(*tensors, is_causal=True)[0, 1]) > 5e-4
    assert_near(tiled(*tensors, method=method, is_causal=True)[0, 1], expected)
    torch.compiler.reset()


def test_new_lengths_and_heads_compile_nothing_new(monkeypatch):
    graphs, plain = [], sparse.attend

    def note(graph, inputs):
        graphs.append(graph)
        return lambda *_: [torch.zeros(1, 1, 1, 1)]

    def attend(*arguments):
        flex.run(*arguments, with_lse=False)
        return plain(*arguments)

    torch.compiler.reset()
    compiled = torch.compile(flex._flex, backend=note, fullgraph=True)
    monkeypatch.setattr(flex, "_compiled", lambda trains: compiled)
    monkeypatch.setattr(sparse, "attend", attend)
    for causal, length, heads in ((False, 2100, 2), (True, 3500, 3), (False, 4200, 2)):
        tiled(*tokens(length, heads=heads), method=kattn.Refined(0.3, fallback=False), is_causal=causal)
    assert len(graphs) == 3  # one for each mask
    torch.compiler.reset()


@pytest.fixture
def kernel_device(device):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton is not in its interpreter")
    return device


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_tree_kernel_equals_the_plain_tree(kernel_device):
    from kattn.backends.flex.tree import heights

    points = torch.randn(3, 1100, 20, device=kernel_device)
    points[2, 100:] = points[2, 0]  # ties
    counts = torch.tensor([[1100], [0], [333]], device=kernel_device)
    order = tree.tree_order(points, counts, 32, TILE, heights)
    assert torch.equal(order, tree.tree_order(points, counts, 32, TILE))
    assert torch.equal(order.sort().values, torch.arange(1100, device=kernel_device).expand(3, -1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "quorum"), [(torch.float32, None), (torch.float16, Quorum(12, 2.0))], ids=str)
def test_the_voting_kernel_equals_the_plain_vote(dtype, quorum, kernel_device):
    from kattn.backends.flex.votes import vote

    device = kernel_device
    query, landmarks = torch.randn(2, 3, TILE, 24).to(device, dtype), torch.randn(2, 192, 24).to(device, dtype)
    unusual, near, floor, terms = (x.to(device) for x in (*torch.randn(3, 2, 3, TILE), torch.randn(2, 4, 192) / 2))
    near[0], floor[:, :, 5], terms[1, 0, 170:] = -torch.inf, torch.inf, -torch.inf
    reach, thresholds = torch.tensor([[1, 40, 96], [0, 33, 96]]), torch.tensor([-2.0, 0, -torch.inf]).expand(2, 3, 3)
    arguments = Voters(query, unusual, near, floor), landmarks, terms, reach.to(device), thresholds.to(device)
    (first, weights), (expected, wanted) = vote(*arguments, quorum, 0.3), votes.vote(*arguments, quorum, 0.3)
    alone = votes.vote(*arguments, None, 0.3)[0]
    assert len(alone.unique()) > TILE // 2
    assert torch.equal(first, expected)
    assert torch.equal(first, alone) == (quorum is None)
    torch.testing.assert_close(weights, wanted)


@pytest.mark.parametrize("name", ["flex", "triton"])
def test_a_converted_model_routes_each_piece_of_a_prompt(name, device):
    stock, ids = build("llama").to(device), torch.randint(3, 20, (1, 512), device=device)
    model = kattn.convert(twin(stock), kattn.Refined(0.3, fallback=False, chunk=64))
    with torch.no_grad(), kattn.backend(name):
        cache = DynamicCache(config=model.config)
        first, second = (model(x, **{cache_argument(model): cache}) for x in ids.split(300, 1))
        expected = stock(ids).logits
    assert 1e-6 < error(first.logits, expected[:, :300]) < 0.1
    assert 1e-6 < error(second.logits, expected[:, 300:]) < 0.1
