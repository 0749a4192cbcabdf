import pytest
import torch

import kattn
from kattn.methods.base import Call
from kattn.models.transformer import KattnConfig, KattnForTokenClassification
from tests.methods.references import reference
from tests.support import assert_near, clustered, error, gaussian


def test_linformers_length_counts_real_keys():
    method, tensors = kattn.Linformer(8, length=50), gaussian(60)
    with pytest.raises(ValueError, match="takes 50 keys a row, not 60; raise its length"):
        kattn.attention(*tensors, method)
    padded = kattn.attention(*tensors, method, key_mask=(torch.arange(60) >= 10).expand(2, -1))
    assert_near(padded[:, :, 10:], kattn.attention(*(x[:, :, 10:] for x in tensors), method))


def test_linformer_starts_distilling_from_exact_attention_at_full_rank():
    method, tensors = kattn.Linformer(40, length=50), gaussian(40)
    method.start_learning(table := method.draw(16), Call(*tensors, 0.25))
    assert_near(kattn.attention(*tensors, method, projections=table), kattn.attention(*tensors, "exact"))


@pytest.mark.parametrize("causal", [False, True])
def test_reformers_error_falls_with_its_rounds(causal):
    tensors = gaussian(100)
    exact = kattn.attention(*tensors, "exact", is_causal=causal)
    errors = [error(kattn.attention(*tensors, kattn.Reformer(4, 200, n), is_causal=causal), exact) for n in (1, 4, 16)]
    assert errors[2] < 0.3 * errors[1] < 0.2 * errors[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("method", [kattn.Reformer(64, 1, 1), kattn.Reformer(2, 7, 3)], ids=str)
def test_reformer_with_empty_and_crowded_buckets(method, causal):
    tensors = clustered(77)
    assert_near(kattn.attention(*tensors, method, is_causal=causal), reference(*tensors, method, causal))


@pytest.mark.parametrize("method", ["linformer:rank=4,length=40", "reformer:chunk=4"])
def test_a_model_learns_reloads_and_is_measured(method, tmp_path):
    model, ids = KattnForTokenClassification(KattnConfig(method=method)).eval(), torch.randint(1, 257, (2, 40))
    model(ids).logits.square().sum().backward()
    table = model.layers[0].attention.mechanism.projections
    assert (table.grad is not None and bool(table.grad.any())) == method.startswith("linformer")
    table.data.neg_().add_(0.1)
    model.save_pretrained(tmp_path)
    assert kattn.from_pretrained(tmp_path)(ids).logits.equal(model(ids).logits)
    assert kattn.measure(model, ids, method, seeds=2).summaries[method].error > 0
