import json
import re
from collections import Counter

import pytest
import torch

import kattn
from kattn.measuring.questions import GENERATORS, Question, make_context
from kattn.measuring.reading import Reader
from kattn.measuring.scores import wilson
from tests.hf.models import build, inputs, tokenizer
from tests.support import REFINED

PERFORMER = kattn.Performer(features=16)
WORDS = tokenizer()


@pytest.mark.parametrize("task", GENERATORS)
@pytest.mark.parametrize("length", [900, 4000])
def test_every_question_has_its_answer_in_the_context(task, length):
    context = make_context(task, WORDS("~" * length)["input_ids"], length, WORDS, 0)
    text = WORDS.decode(context.tokens)
    assert text.count("~") > 0.45 * length
    assert max(len(context.tokens + a + b) for question in context.questions for a, b in question.steps) == length
    for question in context.questions:
        steps = [tuple(map(WORDS.decode, step)) for step in question.steps]
        for prompt, answer in steps:
            ends = Counter(re.findall(rf"{re.escape(prompt)}( ?\w+)", text))
            assert (ends.pop(answer), list(ends.values())) == ((5, [1, 1, 1]) if task == "words" else (1, []))
        if task == "keys":
            assert question.depth == text.index(steps[0][0]) / len(text)
        if task == "chain":
            assert steps[1][0] == f"\nvar{steps[0][1]} ="


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "method"), [("llama", None), ("gemma3", None), ("llama", PERFORMER), ("llama", "refined")]
)
def test_an_answer_is_right_if_greedy_decoding_gives_it(family, method):
    model = build(family) if method is None else kattn.convert(build(family), method)
    ids = inputs(family)["input_ids"][:1]
    said = model.generate(ids, do_sample=False, max_new_tokens=4, eos_token_id=None)[0, 100:].tolist()
    wrong = [[*said[:n], (said[n] + 1) % 100, *said[n + 1 :]] for n in range(4)]
    reader, prompt = Reader(model, ids[0, :90].tolist()), ids[0, 90:].tolist()
    asked = [[said], *([answer] for answer in wrong), [said, wrong[3]], [said, said]]
    found = [reader.answers(Question([(prompt, answer) for answer in answers], 0)) for answers in asked]
    assert found == [True, *[False] * 5, True]
    assert reader.cache.get_seq_length() == 90


def test_the_divergence_in_decoding_is_that_of_one_pass():
    model, ids = build("llama"), inputs("llama")["input_ids"][:1]
    figures = kattn.measure(model, ids, PERFORMER, seeds=1, decode=70).outputs[str(PERFORMER)]
    exact, mine = (x(ids).logits[0, 30:].log_softmax(-1) for x in (model, kattn.convert(build("llama"), PERFORMER)))
    each = (exact.exp() * (exact - mine)).sum(-1).detach()
    assert (figures["decoded_kl"], figures["decoded_worst_kl"]) == pytest.approx(
        (each.mean().item(), each.max().item()), rel=1e-3
    )


def test_scores_are_counted_saved_and_drawn(tmp_path, monkeypatch):
    def answers(reader, question):
        """The stock model finds every key, and the converted one those in the second half."""
        is_stock = kattn.layer_status(reader.model)[0].method.is_exact
        return "code" in WORDS.decode(question.steps[0][0]) and (is_stock or question.depth >= 0.5)

    monkeypatch.setattr(Reader, "answers", answers)
    ids, label = inputs("llama", length=600)["input_ids"][:1], str(REFINED)
    report = kattn.measure(build("llama"), ids, REFINED, tasks=["keys", "chain"], contexts=2, tokenizer=WORDS)
    keys = [answer for answer in report.answers if answer.task == "keys"]
    kept = sum(answer.depth >= 0.5 for answer in keys)
    assert {answer.length for answer in keys} == {300, 600}
    assert 0 < kept < len(keys)
    assert report.outputs[label]["tasks_kept"] == kept / len(keys)
    assert [note.split(":")[0] for note in report.notes if "no question" in note] == ["chain"]
    assert f"{kept}/{len(keys)}" in str(report)
    assert "of right answers kept" in report.recommendation.reason
    report.save_json(tmp_path / "report.json")
    total = json.loads((tmp_path / "report.json").read_text())["tasks"][-1]
    assert (total["asked"], total["exact_right"], total["kept"]) == (len(report.answers), len(keys), kept)
    assert report.save_plots(tmp_path)[-1].name == "tasks.png"


def test_wilsons_interval():
    assert wilson(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"tasks": True}, "causal language model"),
        ("llama", {"tasks": "riddles"}, "unknown task 'riddles'"),
        ("llama", {"tasks": "keys", "task_lengths": [101]}, "must be at most 100"),
        ("llama", {"tasks": "words"}, "no room"),
        ("llama", {"contexts": 2}, "go with tasks"),
        ("llama", {"decode": 100}, "leaves no prompt"),
    ],
)
def test_bad_requests(family, options, message):
    with pytest.raises(ValueError, match=message):
        kattn.measure(build(family), inputs(family), tokenizer=WORDS, **options)
