import dataclasses

import pytest
import torch

import kattn
from tests.hf.models import build


def sample(rows=2, length=400):
    return {"input_ids": torch.randint(3, 20, (rows, length))}


@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_each_layer_meets_the_error_and_is_saved(family, tmp_path, device):
    model, batch = build(family).to(device), sample()
    loose, tight = (kattn.calibrate(model, batch, bound) for bound in (0.1, 0.02))
    assert 0 < tight[0].checked_error <= 0.02
    assert tight[0].status.method.tolerance < loose[0].status.method.tolerance
    model.save_pretrained(tmp_path)
    assert kattn.layer_status(kattn.from_pretrained(tmp_path)) == [result.status for result in tight]


def test_the_check_is_on_the_second_half():
    model, batch = build("bert"), sample()
    result = kattn.calibrate(model, batch, 0.05)[0]
    forced = dataclasses.replace(result.status.method, fallback=False)
    halves = [kattn.measure(model, ids[None], forced).layers[0].error for ids in batch["input_ids"]]
    assert [result.tuned_error, result.checked_error] == pytest.approx(halves, rel=1e-3)


def test_a_layer_that_fails_the_check_stays_exact(monkeypatch):
    found = iter([0.01, 0.01, 0.2, 0.01])
    monkeypatch.setattr("kattn.measuring.calibration.errors", lambda *_: (next(found), []))
    first, second = kattn.calibrate(build("bert"), sample(), 0.05)
    assert (first.status.method, first.checked_error) == (kattn.Exact(), 0.2)
    assert second.status.method == kattn.Refined(0.14)


@pytest.mark.parametrize(
    ("shape", "bound", "message"),
    [((1, 400), 0.05, "two inputs"), ((2, 20), 0.05, "too short"), ((2, 400), 5, "max_error")],
)
def test_bad_requests_change_nothing(shape, bound, message):
    model = build("bert")
    with pytest.raises(ValueError, match=message):
        kattn.calibrate(model, sample(*shape), bound)
    assert {status.reason for status in kattn.layer_status(model)} == {"not converted"}


@pytest.mark.parametrize(
    ("lengths", "wins", "expected"),
    [
        ((2400, 2400), range(600, 9999), 600),
        ((2400, 2400), range(1000, 9999), 1200),
        ((2400, 2400), [600, 2400], 2400),
        ((2400, 2400), [600, 1200], None),
        ((900, 900, 2400, 1300), [1200, 2400], 2400),
    ],
)
def test_tiles_are_kept_from_the_length_at_which_they_win(lengths, wins, expected, monkeypatch, tmp_path):
    def timed(run, *_, **__):
        is_ours = run.func is kattn.attention
        length = (run.args if is_ours else run.args[0])[0].shape[2]
        return None, 0.5 if is_ours and length in wins else 1.0

    monkeypatch.setattr("kattn.measuring.payoff.timed", timed)
    model = build("llama", num_hidden_layers=1, max_position_embeddings=4096)
    with kattn.backend("flex"):
        (result,) = kattn.calibrate(model, [sample(1, length) for length in lengths], 0.1)
    assert result.status.method.gpu_from == expected
    model.save_pretrained(tmp_path)
    assert kattn.layer_status(kattn.from_pretrained(tmp_path)) == [result.status]
