import json
import math

import pytest
import torch

import kattn
from kattn.measuring.comparison import SDPA, Comparison
from kattn.measuring.passes import with_speeds
from kattn.measuring.report import LayerResult, Report
from kattn.measuring.retrieval import Embeddings
from kattn.measuring.tasks import Vectors
from kattn.measuring.verdict import Judge
from tests.hf.models import build, inputs

PERFORMER = kattn.Performer(features=16)
COARSE = kattn.Refined(budget=0, chunk=16)


def verdict(exact, other, *, method=None, skipped=0.0, **figures):
    """On made-up times at 8,192 tokens: 8 s of SDPA, 8 s of the rest, and `skipped` s on masked keys."""
    methods = {"exact": kattn.Exact(), "other": method or kattn.Refined()}
    report, comparison = Report("", ""), Comparison(1)
    report.outputs["stock"] = {"seconds": 16 + skipped, "perplexity": 10.0}
    comparison.halved[SDPA] = {step: 1 / 4**step for step in range(4)}
    for label, seconds, power in (("exact", exact, 4), ("other", other, 2)):
        report.layers.append(LayerResult("", label, 0.01, [], [0.01], 1, [], seconds, 8, 0, 0, 0.1, 0.1, 0))
        report.tails[label] = 0.1
        report.outputs[label] = {"seconds": 8 + seconds, "perplexity": 10.0} | (figures if label == "other" else {})
        comparison.halved[label] = {step: 1 / power**step for step in range(4)}
    report.untrained = [label for label, method in methods.items() if method.needs_training]
    with_speeds(report.outputs)
    return Judge(report, comparison, 8192, skipped > 0).recommend(methods, "kattn.convert(model, {})")


def test_a_fast_and_faithful_method_is_recommended():
    found = verdict(4, 2)
    assert (found.method, found.code) == ("refined", "kattn.convert(model, kattn.Refined())")
    assert (found.speedup, found.speedup_over_exact) == pytest.approx((1.6, 1.2))
    assert found.pays_from == 4096  # at 2,048, its 0.5 s of attention are what SDPA takes


def test_a_method_is_not_credited_with_what_exact_conversion_gains():
    found = verdict(8, 7.9, skipped=13)
    assert (found.method, found.speedup_over_exact) == ("exact", 1)
    assert found.speedup == pytest.approx(29 / 16)
    assert verdict(8, 7.9).method is None


@pytest.mark.parametrize(
    "figures", [{"perplexity": 10.06}, {"perplexity": math.nan}, {"tasks_kept": 0.96}, {"top10_agreement": 0.8}]
)
def test_speed_buys_no_loss(figures):
    found = verdict(4, 1, **figures)
    assert found.method == "exact"
    assert "loses too much" in found.reason


def test_a_method_that_needs_training_is_never_recommended():
    assert verdict(8, 1, method=PERFORMER).method is None


def test_the_code_gives_the_method_that_was_timed_on_a_gpu():
    with kattn.backend("flex"):
        method = kattn.Refined().approximating(torch.device("cuda"))
    found, model = verdict(8, 2, method=method), build("llama")
    exec(found.code, {"kattn": kattn, "model": model})
    assert kattn.layer_status(model)[0].method == kattn.parse_method(found.method) == kattn.Refined(gpu_from=4096)
    assert found.pays_from == 4096


@pytest.mark.parametrize("family", ["bert", "mistral_window"])
def test_a_short_input_is_left_alone(family, tmp_path):
    report = kattn.measure(build(family), inputs(family), seeds=1)
    assert "leave the model alone at 100 tokens" in str(report)
    assert ("performer*" in str(report)) == (family == "bert")
    report.save_json(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["recommendation"]["method"] is None
    assert {"stock", "exact"} <= saved["outputs"].keys()


def test_a_conversion_that_loses_too_much_is_undone():
    model = kattn.convert(build("llama"), COARSE)
    assert kattn.measure(model, inputs("llama", length=300)).recommendation.method == "exact"


def test_several_documents_give_their_mean_and_spread():
    model, ids, label = build("bert").bert, inputs("bert", length=300)["input_ids"], str(COARSE)
    documents = [ids[:1], ids[1:, :200]]
    report = kattn.measure(model, documents, COARSE)
    converted = kattn.convert(build("bert").bert, COARSE)
    gaps = [1 - torch.cosine_similarity(model(x)[0].mean(1), converted(x)[0].mean(1)).item() for x in documents]
    assert min(gaps) > 1e-6
    assert [1 - x["pooled_cosine"] for x in report.documents[label]] == pytest.approx(gaps, abs=3e-7)
    assert report.outputs[label]["cosine"] == pytest.approx(sum(x["cosine"] for x in report.documents[label]) / 2)
    assert report.outputs["exact"]["top10_agreement"] == 1
    assert report.summaries[label].layers == 2
    assert "Spread over the documents" in str(report)


@pytest.mark.parametrize(("pooling", "cosine"), [("cls", 1.0), ("lasttoken", -1.0)])
def test_the_top_ten_are_those_of_the_pooled_vectors(pooling, cosine):
    tokens, embeddings = torch.randn(100, 2, 8), Embeddings(pooling, 1)
    exact, changed = (Vectors(x, False, [*x], None) for x in (tokens, tokens * torch.tensor([[1], [-1]])))
    embeddings.add("stock", exact, exact)
    assert embeddings.add("changed", changed, exact)["pooled_cosine"] == pytest.approx(cosine)
    assert embeddings.figures("changed", "stock") == {"top10_agreement": max(cosine, 0)}
