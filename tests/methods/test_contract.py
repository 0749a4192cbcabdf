"""The promises of docs/contract.md, for every method, direction and device."""

import dataclasses
import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import kattn
from kattn.measuring.resources import peak_bytes
from tests import support
from tests.methods.references import reference
from tests.support import REFINED, assert_near, error, gaussian, with_gradients

clustered = functools.partial(support.clustered, local=True)  # so that small chunks have clusters worth a landmark

TILED = dataclasses.replace(REFINED, tolerance=0.08)  # at which some tiles of these rows are chosen, and not all
ON_CUDA = torch.cuda.is_available()
WITH_FORMULA = [
    kattn.Exact(),
    kattn.Performer(features=32),
    kattn.Nystrom(landmarks=16),
    kattn.Performer(features=32, window=24),
    kattn.Performer(features=8, window=9, map="learned"),
    kattn.Performer(features=0, window=24),
    kattn.Performer(features=32, map="hyperbolic", projection="sobol"),
    kattn.Performer(features=32, map="relu", projection="fastfood"),
    kattn.Performer(map="elu"),
    kattn.Window(24),
    kattn.Hybrid((1,), kattn.Exact(), kattn.Window(24)),
    kattn.Linformer(rank=16, length=512),
    kattn.Reformer(buckets=4, chunk=24, rounds=2),
]
METHODS = [
    *WITH_FORMULA,
    REFINED,
    dataclasses.replace(REFINED, budget=40),
    kattn.Performer(features=32, balance=True, projection="gaussian"),
    kattn.Performer(features=32, map="optimal"),
    kattn.Performer(features=16, map="sampled"),
    kattn.Nystrom(16, solve="ridge"),
    kattn.Nystrom(16, choice="kmeans", solve="ridge"),
    kattn.Nystrom(16, choice="uniform"),
    kattn.Nystrom(16, choice="farthest", solve="truncated"),
    *(kattn.Nystrom(16, choice=choice, solve="ridge") for choice in ("leverage", "cholesky", "rpcholesky", "learned")),
]
CASES = [(method, causal) for method in METHODS for causal in (False, True) if not method.refusal(is_causal=causal)]
CLASSIC = [case for case in CASES if case[0] in WITH_FORMULA]


def is_lean(method):
    """Whether it stores no matrix of tokens by features, nor a second copy of its inputs."""
    return method in WITH_FORMULA[:3] or getattr(method, "map", None) == "hyperbolic"


def is_discrete(method):
    """Whether it makes choices from the data, row by row."""
    chooses = getattr(method, "choice", "segments") != "segments" or getattr(method, "map", None) == "sampled"
    return chooses or isinstance(method, kattn.Refined)


def fewest_heads(method):
    return 1 + isinstance(method, kattn.Hybrid)


def backends(method):
    """Short inputs reach Numba only under Refined, unless it is asked for."""
    if isinstance(method, kattn.Refined):
        return ["numba", "torch", *["flex"] * (method.budget is None)]
    return [
        "auto",
        *["numba"] * (method in WITH_FORMULA[:5] or method in WITH_FORMULA[-1:]),
        *["triton"] * (ON_CUDA and method in WITH_FORMULA[1:4]),
    ]


def over(cases, but=None):
    cases = [
        (TILED if backend == "flex" else method, causal, backend)
        for method, causal in cases
        for backend in backends(method)
        if backend != but
    ]
    ids = [f"{method}{'-causal' * causal}-{backend}" for method, causal, backend in cases]
    mark = pytest.mark.parametrize(("method", "causal", "backend"), cases, ids=ids, indirect=["backend"])
    return lambda test: pytest.mark.usefixtures("backend")(mark(test))


every_case = over(CASES)
causal_cases = over([case for case in CASES if case[1]])
bidirectional_cases = over([case for case in CASES if not case[1]])


def bind(method, causal, **options):
    return functools.partial(
        kattn.attention, method=method, is_causal=causal, **{"independent_queries": False} | options
    )


def padding(kind, device, real=200, extra=64):
    at = {"left": 0, "middle": 77, "right": real}.get(kind)
    mask = torch.ones(real + extra, dtype=torch.bool)
    mask[torch.randperm(real + extra)[:extra] if at is None else slice(at, at + extra)] = False
    return mask.to(device)


def spread(x, mask, fill):
    out = x.new_full((*x.shape[:2], len(mask), x.shape[3]), fill)
    out[:, :, mask] = x
    return out


@over([case for case in CASES if isinstance(case[0], kattn.Refined)], but="flex")  # test_tiles.py has longer rows
def test_the_suite_reaches_landmarks_and_routes(method, causal, device):
    tensors, usage, coarse = clustered(device=device), kattn.Usage(), kattn.Usage()
    kattn.attention(*tensors, method, is_causal=causal, usage=usage)
    kattn.attention(*tensors, dataclasses.replace(method, budget=0), is_causal=causal, usage=coarse)
    assert usage.exact_share < 0.4
    assert coarse.keys < usage.keys < usage.visible_keys


@over(CLASSIC)
@pytest.mark.parametrize(
    "shape", [{}, {"heads": 4, "kv_heads": 2}, {"queries": 70}, {"value_dim": 24}, {"dim": 10}], ids=str
)
def test_equals_the_paper_forward_and_backward(method, causal, shape, device):
    tensors = gaussian(150, device=device, **shape)
    expected = with_gradients(lambda *x: reference(*x, method, causal), tensors)
    for ours, theirs in zip(with_gradients(bind(method, causal), tensors), expected):
        assert_near(ours, theirs, 5e-5)


@every_case
@pytest.mark.parametrize("kind", ["left", "middle", "right", "scattered"])
@pytest.mark.parametrize("fill", [3.0, 1e30, float("nan")])
@pytest.mark.parametrize("mask_queries", [True, False])
def test_padding_changes_nothing_and_is_never_read(method, causal, kind, fill, mask_queries, device, backend):
    # Both calls on one backend: the padding would take "auto" to another, and its rounding is not what is tested.
    run = functools.partial(bind, method, causal, backend="torch" if backend == "auto" else backend)
    tensors, mask = clustered(device=device), padding(kind, device)
    masks = {"key_mask": mask.expand(2, -1)} | ({"query_mask": mask.expand(2, -1)} if mask_queries else {})
    padded = with_gradients(lambda *x: run(**masks)(*x)[:, :, mask], [spread(x, mask, fill) for x in tensors])
    plain = with_gradients(run(), tensors)
    assert_near(padded[0], plain[0])
    inferred = run(**masks)(*(spread(x, mask, fill) for x in tensors))  # with no gradient
    assert_near(inferred[:, :, mask], run()(*tensors))
    for ours, theirs in zip(padded[1:], plain[1:]):
        assert_near(ours, spread(theirs, mask, 0), 1e-4)


@every_case
def test_queries_outside_the_query_mask_give_zeros(method, causal, device):
    mask = padding("middle", device).expand(2, -1)
    assert not bind(method, causal, key_mask=mask, query_mask=mask)(*clustered(264, device=device))[
        :, :, ~mask[0]
    ].any()


@over([case for case in CASES if getattr(case[0], "budget", None) is None])
def test_queries_outside_the_key_mask_still_get_an_output(method, causal, device):
    query, key, value = clustered(264, device=device)
    mask = padding("middle", device)
    query[:, :, 77] = query[:, :, 76]
    out = bind(method, causal, key_mask=mask.expand(2, -1))(query, key, value)
    assert_near(out[:, :, 77], out[:, :, 76], 0.1 if isinstance(method, kattn.Refined) else 2e-5)


@every_case
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(lengths=st.lists(st.integers(1, 150), min_size=2, max_size=4))
def test_rows_of_any_lengths_equal_each_row_alone(method, causal, lengths):
    torch.manual_seed(0)
    tensors = clustered(150, batch=len(lengths))
    mask = torch.arange(150) < torch.tensor(lengths)[:, None]
    out = bind(method, causal, key_mask=mask, query_mask=mask)(*tensors)
    for row, n in enumerate(lengths):
        assert_near(out[row, None, :, :n], bind(method, causal)(*(x[row, None, :, :n] for x in tensors)))


@bidirectional_cases
@pytest.mark.parametrize("real_queries", [5, 90])
def test_cross_attention_with_both_sides_padded(method, causal, real_queries, device):
    query, key, value = clustered(200, queries=120, device=device)
    masks = {"key_mask": torch.arange(200) < 150, "query_mask": torch.arange(120) >= 120 - real_queries}
    out = bind(method, causal, **{name: mask.expand(2, -1) for name, mask in masks.items()})(query, key, value)
    assert_near(
        out[:, :, -real_queries:], bind(method, causal)(query[:, :, -real_queries:], key[:, :, :150], value[:, :, :150])
    )


@every_case
@pytest.mark.parametrize("mask_queries", [True, False])
def test_packed_documents_equal_each_alone(method, causal, mask_queries, device):
    tensors = clustered(400, device=device)
    ids = torch.tensor([[7] * 180 + [3] * 170 + [9] * 49 + [1], [0] * 100 + [1] * 200 + [0] * 100], device=device)
    mask = torch.rand(2, 400, device=device) > 0.05

    def alone(*inputs):
        out = torch.zeros_like(inputs[0])
        for row in range(2):
            for document in ids[row].unique():
                mine = (ids[row] == document) & mask[row]
                out[row, :, mine] = bind(method, causal)(*(x[row, None][:, :, mine] for x in inputs))[0]
        return out

    run = bind(method, causal, segment_ids=ids, key_mask=mask, query_mask=mask if mask_queries else None)
    packed = with_gradients(lambda *x: run(*x) * mask[:, None, :, None], tensors)
    for ours, theirs in zip(packed, with_gradients(alone, tensors)):
        assert_near(ours, theirs, 1e-4)


@every_case
@pytest.mark.parametrize("factor", [10.0, float("nan")])
def test_rows_are_independent(method, causal, factor, device):
    tensors = clustered(device=device)
    changed = [x * torch.tensor([1, factor], device=device)[:, None, None, None] for x in tensors]
    assert_near(bind(method, causal)(*changed)[0], bind(method, causal)(*tensors)[0], 2e-6)


@causal_cases
@pytest.mark.parametrize("factor", [10.0, 1000.0])
@pytest.mark.parametrize("cut", [1, 150, 256])
def test_no_later_token_changes_an_earlier_output(method, causal, factor, cut, device):
    tensors = clustered(400, device=device)
    expected = bind(method, causal)(*tensors)[:, :, :cut]
    changed = [torch.cat([x[:, :, :cut], x[:, :, cut:].flip(2) * factor], 2) for x in tensors]
    assert_near(bind(method, causal)(*changed)[:, :, :cut], expected, 2e-6)
    assert_near(bind(method, causal)(*(x[:, :, :cut] for x in tensors)), expected, 2e-6)


@bidirectional_cases
def test_independent_queries_do_not_affect_each_other(method, causal, device):
    query, key, value = clustered(device=device)
    run = bind(method, causal, independent_queries=True)
    assert_near(run(query[:, :, :100], key, value), run(query, key, value)[:, :, :100], 2e-6)


@bidirectional_cases
def test_cross_attention_is_safe_by_default(method, causal, device):
    query, key, value = clustered(queries=150, device=device)
    first = kattn.attention(query[:, :, :100], key, value, method)
    assert_near(first, kattn.attention(query, key, value, method)[:, :, :100], 2e-6)


@every_case
@pytest.mark.parametrize("fill", [float("nan"), float("inf")])
def test_a_bad_query_spoils_only_its_own_output(method, causal, fill, device):
    query, key, value = clustered(device=device)
    query[0, 1, 50, 3] = fill
    is_spoilt = ~bind(method, causal)(query, key, value).isfinite().all(3)
    assert is_spoilt.nonzero().tolist() in ([[0, 1, 50]], [] if fill > 0 else None)


@every_case
def test_grad_and_vmap_of_torch_func(method, causal, device):
    tensors, mask = (
        clustered(device=device),
        torch.arange(200, device=device) < torch.tensor([[200], [170]], device=device),
    )

    def loss(query, key, value, mask):
        return bind(method, causal, key_mask=mask[None])(query[None], key[None], value[None]).square().sum()

    found = torch.func.vmap(torch.func.grad(loss, (0, 1, 2)))(*tensors, mask)
    leaves = [x.clone().requires_grad_() for x in tensors]
    for ours, theirs in zip(found, torch.autograd.grad(sum(map(loss, *leaves, mask)), leaves)):
        assert_near(ours, theirs, 1e-4)


@every_case
def test_dropout_is_applied_and_unbiased(method, causal, device):
    query, key, value = clustered(batch=4, device=device)
    out = bind(method, causal, dropout_p=0.5)(query, key, torch.ones_like(value))
    assert out.std() > 0.03
    assert abs(out.mean() - 1) < 0.15


@every_case
@pytest.mark.parametrize("length", [1, 10, 65, 130])
def test_any_length_and_no_mask_equals_a_full_one(method, causal, length, device, monkeypatch):
    monkeypatch.setattr("kattn.methods.functional._drop_if_full", lambda mask: mask)  # as on a GPU, or in a graph
    tensors = clustered(length, device=device)
    assert_near(
        bind(method, causal, key_mask=torch.ones(2, length, dtype=torch.long))(*tensors), bind(method, causal)(*tensors)
    )


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_half_precision_stays_near_fp32(method, causal, dtype, autocast, padded, device):
    rounded = gaussian(device=device, dtype=dtype)
    run = bind(method, causal, key_mask=padding("middle", device, 150, 50).expand(2, -1) if padded else None)
    expected = with_gradients(run, [x.float() for x in rounded])
    assert_near(run(*rounded), run(*(x.float() for x in rounded)), 4e-3 if dtype == torch.float16 else 3e-2)
    with torch.autocast(device, dtype, enabled=autocast):
        results = with_gradients(run, [x.float() if autocast else x for x in rounded])
    assert results[0].dtype == dtype
    for ours, theirs in zip(results, expected):
        assert_near(ours, theirs, 4e-3 if dtype == torch.float16 else 3e-2)


@every_case
@pytest.mark.parametrize("factor", [10, 30])
@pytest.mark.parametrize("make", [gaussian, clustered])
def test_large_logits_stay_finite_and_in_the_range_of_the_values(method, causal, factor, make, device):
    query, key, value = make(device=device)
    out, *gradients = with_gradients(bind(method, causal), [query * factor, key * factor, value])
    assert all(x.isfinite().all() for x in gradients)
    within = (out >= value.amin(2, keepdim=True) - 1e-3) & (out <= value.amax(2, keepdim=True) + 1e-3)
    assert (out.isfinite() if isinstance(method, kattn.Linformer) else within).all()


@over(CLASSIC)
@pytest.mark.parametrize(("factor", "bound"), [(2, 5e-5), (30, 3e-3)])
def test_no_epsilon_pools_large_logits(method, causal, factor, bound, device):
    query, key, value = gaussian(device=device)
    assert_near(
        bind(method, causal)(query * factor, key * factor, value),
        reference(query * factor, key * factor, value, method, causal),
        bound,
    )


@every_case
def test_weights_sum_to_one(method, causal, device):
    query, key, value = clustered(device=device)
    assert_near(bind(method, causal)(query, key, torch.ones_like(value)), torch.ones_like(value), 2e-6)
    if causal:
        assert_near(bind(method, causal)(query, key, value)[:, :, 0], value[:, :, 0], 2e-6)


@bidirectional_cases
def test_a_shift_common_to_all_keys_is_ignored(method, causal, device):
    query, key, value = clustered(device=device)
    assert_near(
        bind(method, causal)(query, key + 5 * torch.randn(16, device=device), value),
        bind(method, causal)(query, key, value),
        1e-4,
    )


@every_case
@pytest.mark.parametrize("length", [40, 200])
def test_a_row_with_no_real_key_gives_zeros(method, causal, length, device):
    mask = torch.tensor([[True], [False]], device=device).expand(2, length)
    results = with_gradients(bind(method, causal, key_mask=mask), clustered(length, device=device))
    assert all(x[0].isfinite().all() and x[0].any() and not x[1].any() for x in results)


@every_case
def test_same_result_twice_and_the_global_generator_is_left_alone(method, causal, device):
    tensors = clustered(device=device)
    before = torch.get_rng_state()
    assert torch.equal(bind(method, causal)(*tensors), bind(method, causal)(*tensors))
    assert torch.equal(torch.get_rng_state(), before)


@every_case
@pytest.mark.parametrize("padded", [False, True])
def test_memory_is_linear_forward_and_backward(method, causal, padded, device):
    method = dataclasses.replace(method, chunk=512) if isinstance(method, kattn.Refined) else method

    def peak(length):
        tensors = clustered(length, batch=1, heads=fewest_heads(method), device=device)
        sized = dataclasses.replace(method, length=length) if isinstance(method, kattn.Linformer) else method
        run = bind(sized, causal, key_mask=(torch.arange(length) > 9)[None] if padded else None)
        return peak_bytes(lambda: with_gradients(run, tensors), torch.device(device))

    # Long enough that tiles are full.
    short = 4096 if device == "cpu" else 65_536 if isinstance(method, kattn.Refined) else 16_384
    assert peak(4 * short) < 5 * peak(short)


@over([case for case in CASES if is_lean(case[0]) or isinstance(case[0], kattn.Refined)])
def test_little_is_saved_for_backward(method, causal, device):
    tensors, saved = [x.requires_grad_() for x in clustered(512, dim=64, device=device)], {}

    def pack(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        bind(method, causal)(*tensors)
    sdpa = 4 * tensors[0].nbytes
    assert sum(saved.values()) < (8 if isinstance(method, kattn.Refined) else 1.6) * sdpa


@every_case
@pytest.mark.parametrize("padded", [False, True])
def test_gradcheck(method, causal, padded, device):
    heads = {"heads": 2 * fewest_heads(method), "kv_heads": fewest_heads(method)}
    tensors = [x.requires_grad_() for x in clustered(150, batch=1, dim=4, dtype=torch.float64, device=device, **heads)]
    run = bind(method, causal, key_mask=(torch.arange(150) % 9 > 0)[None] if padded else None)
    assert torch.autograd.gradcheck(run, tensors, fast_mode=True, nondet_tol=1e-10)


@every_case
def test_recomputation_gives_the_same_gradients(method, causal, device):
    tensors, run = clustered(device=device), bind(method, causal)
    for ours, theirs in zip(
        with_gradients(lambda *x: checkpoint(run, *x, use_reentrant=False), tensors), with_gradients(run, tensors)
    ):
        assert_near(ours, theirs, 1e-6)


@every_case
def test_grouped_heads_other_widths_and_strides(method, causal, device):
    tensors = clustered(heads=4, kv_heads=2, value_dim=8, device=device)
    expected = bind(method, causal)(*tensors)
    if method in (*WITH_FORMULA, REFINED):
        assert_near(
            expected,
            reference(*tensors, kattn.Exact() if method == REFINED else method, causal),
            0.1 if isinstance(method, kattn.Refined) else 5e-5,
        )
    for a, b in [(1, 2), (2, 3), (0, 3)]:
        assert_near(bind(method, causal)(*(x.transpose(a, b).contiguous().transpose(a, b) for x in tensors)), expected)


@every_case
def test_scale(method, causal, device):
    query, key, value = clustered(device=device)
    assert_near(bind(method, causal, scale=1.0)(query / 2, key / 2, value), bind(method, causal)(query, key, value))


@every_case
@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_inputs(method, causal, empty, device):
    query, key, value = gaussian(20, batch=0 if empty == "batch" else 2, value_dim=8, device=device)
    if empty == "keys":
        key, value = key[:, :, :0], value[:, :, :0]
    if empty == "queries" or (empty == "keys" and causal):
        query = query[:, :, :0]
    results = with_gradients(bind(method, causal), [query, key, value])
    assert results[0].shape == (*query.shape[:3], 8)
    assert not any(x.any() for x in results)


@every_case
@pytest.mark.parametrize("padded", [False, True])
def test_compiles(method, causal, padded, device):
    torch.compiler.reset()
    tensors = clustered(device=device)
    run = bind(method, causal, key_mask=padding("left", device, 150, 50).expand(2, -1) if padded else None)
    compiled = torch.compile(lambda *x: run(*x), backend="aot_eager", fullgraph=not is_discrete(method))
    for ours, theirs in zip(with_gradients(compiled, tensors), with_gradients(run, tensors)):
        assert_near(ours, theirs, 1e-4)


@over([case for case in CASES if case[0] != kattn.Exact()])
def test_a_dense_bias_is_an_error_that_names_the_way_out(method, causal):
    with pytest.raises(ValueError, match="Exact"):
        bind(method, causal, attn_mask=torch.zeros(200, 200))(*gaussian())
    with pytest.raises(ValueError, match="Exact"):
        bind(method, causal, key_mask=torch.ones(2, 1, 200, 200))(*gaussian())


def converges(method):
    fixed = getattr(method, "map", None) in ("relu", "elu") or method.learns or getattr(method, "budget", None)
    return method.size and getattr(method, method.size) and not fixed


@over([case for case in CASES if converges(case[0])], but="flex")
def test_error_falls_as_the_method_grows(method, causal, device):
    query, key, value = clustered(512, topics=40, noise=0.3, local=isinstance(method, kattn.Refined), device=device)
    if isinstance(method, kattn.Nystrom):  # its landmarks need neighbours to be alike
        query, key, value = (x.cumsum(2) / 16 for x in gaussian(512, device=device))
    option, sizes = {
        "performer": ("features", [16, 256, 4096]),
        "window": ("keys", [16, 256, 512]),
        "nystrom": ("landmarks", [4, 32, 512]),
        "refined": ("tolerance", [0.2, 0.02, 0.002]),
    }[method.name]
    tensors = (query / 2, key / 2, value)
    exact = bind(kattn.Exact(), causal)(*tensors)
    errors = [error(bind(dataclasses.replace(method, **{option: size}), causal)(*tensors), exact) for size in sizes]
    assert errors[2] < 0.7 * errors[1] < 0.49 * errors[0]


@pytest.mark.parametrize("method", WITH_FORMULA[1:3], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_exports_with_a_dynamic_length(method, padded):
    class Wrapped(torch.nn.Module):
        def forward(self, query, key, value, mask):
            return kattn.attention(query, key, value, method, key_mask=mask if padded else None)

    def inputs(length):
        return *gaussian(length), (torch.arange(length) > 3).repeat(2, 1)

    length = torch.export.Dim("length", min=2, max=2**20)
    program = torch.export.export(Wrapped(), inputs(200), dynamic_shapes=[*[{2: length}] * 3, {1: length}]).module()
    for tensors in map(inputs, (10, 64, 333)):
        assert_near(program(*tensors), Wrapped()(*tensors))
