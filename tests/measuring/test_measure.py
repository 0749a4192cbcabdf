import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock
from torch import nn

import kattn
from kattn.measuring.comparison import Comparison
from kattn.measuring.recall import RecallProbe
from kattn.measuring.resources import peak_bytes, timed
from kattn.measuring.tails import Tail, query_errors
from tests.hf.models import build, inputs, output, tokenizer
from tests.support import REFINED, clustered, error, gaussian

PERFORMER = kattn.Performer(features=16)


def test_tensor_errors_are_those_of_the_formula(device):
    query, key, value = tensors = gaussian(device=device)
    report = kattn.measure_tensors(*tensors, [PERFORMER, "exact"], seeds=2)
    exact = (query @ key.mT / 4).softmax(-1) @ value
    outs = [kattn.attention(*tensors, dataclasses.replace(PERFORMER, seed=seed)) for seed in (0, 1)]
    result = report.layers[0]
    assert result.seed_errors == pytest.approx([error(out, exact) for out in outs], rel=1e-4)
    assert result.head_errors[1] == pytest.approx(sum(error(out[:, 1], exact[:, 1]) for out in outs) / 2, rel=1e-4)
    assert result.baseline == pytest.approx(error(value.mean(2, keepdim=True).expand_as(exact), exact), rel=1e-4)
    assert (report.summaries["exact"].error, report.summaries["exact"].exact_share) == (0, 1)


def test_padding_counts_in_no_error():
    tensors, mask = gaussian(batch=1), (torch.arange(200) < 120)[None]
    padded = kattn.measure_tensors(*tensors, PERFORMER, key_mask=mask, is_causal=True).layers[0]
    plain = kattn.measure_tensors(*(x[:, :, :120] for x in tensors), PERFORMER, is_causal=True).layers[0]
    assert (padded.error, padded.baseline) == pytest.approx((plain.error, plain.baseline), rel=1e-4)


@pytest.mark.parametrize(("index", "name", "number"), [(0, "query", math.nan), (2, "value", math.inf)])
def test_tensors_that_are_not_finite_are_refused(index, name, number):
    tensors = list(gaussian())
    tensors[index][1, 0, 7, 3] = number
    with pytest.raises(ValueError, match=rf"{name} has NaN or infinity, first at \[1, 0, 7, 3\]"):
        kattn.measure_tensors(*tensors, PERFORMER)


def test_a_model_that_overflows_is_refused():
    model = build("llama")
    model.model.layers[1].self_attn.k_proj.weight.data.fill_(math.inf)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn, the key has NaN"):
        kattn.measure(model, inputs("llama"), PERFORMER)


def test_no_square_matrix_is_held():
    tensors = gaussian(8192, batch=1, heads=1)
    assert peak_bytes(lambda: kattn.measure_tensors(*tensors, PERFORMER, seeds=1), torch.device("cpu")) < 8192**2 / 4


def test_peak_bytes_follows_what_torch_and_numpy_free():
    def twice():
        for _ in range(2):
            (torch.ones(10**6) + 1).view(10, -1).sum()

    def both():
        np.ones(2 * 10**6, np.float32)
        held = torch.ones(10**6)
        return held + torch.from_numpy(np.ones(10**6, np.float32))

    # Python's own small objects count too.
    assert peak_bytes(twice, torch.device("cpu")) == pytest.approx(8e6, abs=2e4)
    assert peak_bytes(both, torch.device("cpu")) == pytest.approx(12e6, abs=2e4)


def test_no_time_passes_while_a_kernel_compiles(monkeypatch):
    now = [0.0]
    for clock in ("kattn.measuring.resources.time.perf_counter", "numba.core.event.timer"):
        monkeypatch.setattr(clock, lambda: now[0])

    def first_call():
        with global_compiler_lock:
            now[0] += 12
        now[0] += 1

    assert timed(first_call, torch.device("cpu"))[1] == pytest.approx(1)


def test_the_reference_is_pytorchs_own_kernel(monkeypatch):
    def offered(*_, **__):
        raise AssertionError("kattn's own kernel was considered")

    monkeypatch.setattr("kattn.backends.numba.supports", offered)
    tensors = gaussian(1100, batch=1, heads=1)
    reference, _ = Comparison(1).add("", tensors, {}, lambda: kattn.attention(*tensors, "exact"), {})
    assert reference.equal(nn.functional.scaled_dot_product_attention(*tensors))


def test_a_querys_error_is_relative_to_its_own_output_or_its_heads():
    exact = torch.tensor([[1.0, 7, 1e6], [2, 2, 1e6]])[None, :, :, None]  # the first head's RMS is 5
    found = query_errors(exact + 1, exact, torch.tensor([[True, True, False]]))
    assert found.tolist() == pytest.approx([1 / 5, 1 / 7, 1 / 2, 1 / 2])


def test_the_tail_spares_one_query_in_ten_thousand():
    tail = Tail()
    for part in torch.randperm(300_000).split(70_000):
        tail.add(part)
    assert tail.value == 299_999 - 30


def test_the_tail_is_pooled_over_layers():
    report = kattn.measure(build("llama"), inputs("llama", length=700), PERFORMER, seeds=1)
    tails = [result.tail for result in report.layers if result.method == str(PERFORMER)]
    # A layer's 5,600 queries spare none, and the two together spare the worst.
    assert min(tails) <= report.summaries[str(PERFORMER)].tail < max(tails)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_divergence_is_that_of_the_models_own_logits(family):
    changes = {"final_logit_softcapping": 1.0} if family == "gemma3" else {}
    model, batch = build(family, **changes), inputs(family, length=300)
    figures = kattn.measure(model, batch, PERFORMER, seeds=1).outputs[str(PERFORMER)]
    exact = model(**batch).logits[:, :-1].log_softmax(-1)
    mine = kattn.convert(model, PERFORMER)(**batch).logits[:, :-1].log_softmax(-1)
    each = (exact.exp() * (exact - mine)).sum(-1).detach()
    assert (figures["kl"], figures["worst_kl"]) == pytest.approx((each.mean().item(), each.max().item()), rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_perplexity_is_the_models_own(family, device):
    changes = {"final_logit_softcapping": 1.0} if family == "gemma3" else {}
    model, batch = (
        build(family, **changes).to(device),
        {n: x.to(device) for n, x in inputs(family, "right", length=700).items()},
    )
    report = kattn.measure(model, batch, [PERFORMER, "nystrom"], seeds=1)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for label in ("exact", str(PERFORMER)):
        loss = kattn.convert(model, label)(**batch, labels=labels).loss.item()
        assert report.outputs[label]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert report.outputs[str(PERFORMER)]["top1_agreement"] < 1
    assert any("cannot be causal" in note for note in report.notes)


def test_masked_accuracy_is_the_models_own():
    model, batch = build("modernbert"), inputs("modernbert")
    labels = model(**batch).logits.argmax(-1)
    labels[0, :50] = (labels[0, :50] + 1) % 100
    assert kattn.measure(model, batch | {"labels": labels}, PERFORMER).outputs["exact"]["masked_accuracy"] == 0.75
    assert "masked_accuracy" in kattn.measure(model, batch, PERFORMER, tokenizer=tokenizer()).outputs["exact"]


@pytest.mark.parametrize(
    ("family", "figure"),
    [
        ("dinov2", "cosine"),
        ("vit", "cosine"),
        ("clip", "cosine"),
        ("whisper", "top1_agreement"),
        ("bart", "top1_agreement"),
    ],
)
def test_other_models_get_a_figure_and_are_left_as_they_were(family, figure):
    model, batch = build(family).train(), inputs(family)
    before = (str(model), model.config.to_dict())
    report = kattn.measure(model, batch, [PERFORMER, "exact"], seeds=1)
    assert report.outputs[str(PERFORMER)][figure] < 0.9999 < report.outputs["exact"][figure]
    assert model.training
    assert (str(model), model.config.to_dict()) == before


def test_a_converted_model_is_measured_with_its_own_projections():
    model, batch = kattn.convert(build("dinov2"), PERFORMER), inputs("dinov2")
    for layer in model.encoder.layer:
        next(layer.buffers()).zero_()  # which nearly pools the values
    report = kattn.measure(model, batch)
    cosine = torch.cosine_similarity(output(model, batch), output(build("dinov2"), batch), -1).mean()
    assert report.outputs["converted"]["cosine"] == pytest.approx(cosine.item())
    assert report.summaries["converted"].layers == 2


def test_a_model_of_kattn_layers():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    block.self_attn = kattn.Attention(16, 2, kattn.Nystrom(landmarks=4))
    report = kattn.measure(block, torch.randn(2, 50, 16))
    assert 0 < report.layers[0].error < 2
    assert report.outputs["converted"]["cosine"] < 1


def test_a_sweep_is_saved_and_drawn(tmp_path):
    model = build("bert")
    model.name_or_path = r"[/bold] $\nosuch$"
    report = kattn.measure(model, inputs("bert"), [REFINED, "performer", "nystrom"], seeds=1, sweep=True)
    assert len(report.summaries) == 16
    assert model.name_or_path in str(report)
    report.save_json(tmp_path / "report.json")
    assert (
        json.loads((tmp_path / "report.json").read_text())["layers"][0]["head_errors"] == report.layers[0].head_errors
    )
    assert [path.read_bytes()[1:4] for path in report.save_plots(tmp_path)] == [b"PNG"] * 3


class Looker(nn.Module):
    """Predicts whatever first followed the last 20 tokens, if that is at most `reach` back."""

    def __init__(self, reach):
        super().__init__()
        self.reach, self.head = reach, nn.Identity()

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, **_):
        text = bytes(input_ids[0].tolist())
        found = [text.find(text[max(n - 19, 0) : n + 1], max(n - self.reach, 0), n) for n in range(len(text))]
        best = torch.tensor([[text[at + 20] if 0 <= at < len(text) - 20 else 0 for at in found]])
        return type("Output", (), {"logits": self.head(nn.functional.one_hot(best, 100).float())})


def test_the_recall_probe_needs_distant_context():
    words = tokenizer()
    probe = RecallProbe(torch.randint(40, 90, (2000,)), words, 15)
    assert [task.batch["input_ids"].shape for task, _ in probe.rounds] == [(1, 2000)] * 2
    far, near = probe.run(Looker(2000)), probe.run(Looker(900))
    assert probe.score(far, far) == {"planted": 15, "recalled": 15, "recall_kept": 1}
    assert 0 < probe.score(near, far)["recall_kept"] < 0.7
    beyond = RecallProbe(torch.randint(40, 90, (2000,)), words, 15, 900)
    assert beyond.run(Looker(2000)).all() and not beyond.run(Looker(900)).any()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"inputs": {"input_ids": [[1, 2]]}}, "return_tensors"),
        ("bert", {"recall": 5}, "causal language model"),
        ("llama", {"methods": "nystrom"}, "cannot be causal"),
        ("llama", {"inputs": torch.ones(1, 1, dtype=torch.long)}, "too short"),
        ("mpnet", {}, "no layer"),
    ],
)
def test_bad_requests(family, options, message):
    with pytest.raises(ValueError, match=message):
        kattn.measure(build(family), **{"inputs": inputs(family)} | options)


def test_refined_is_measured_approximating_where_it_would_always_run_exactly(monkeypatch):
    approximating = kattn.Refined.approximating
    tensors = clustered(300)
    assert kattn.measure_tensors(*tensors, "refined").summaries["refined"].exact_share == 1
    monkeypatch.setattr(kattn.Refined, "approximating", lambda self, _: approximating(self, torch.device("mps")))
    summary = kattn.measure_tensors(*tensors, "refined").summaries["refined"]
    assert summary.exact_share < 1
    assert 0 < summary.error < 0.06
