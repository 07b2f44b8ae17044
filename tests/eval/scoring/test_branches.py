"""Continuations that share one cache score as if each were read alone."""

import pytest
import torch

import tiny
from eval.scoring.branches import Branch, SharedText, score_branches
from eval.tasks.longcontext.baselines import baseline


def with_baseline(flag, value):
    model = tiny.model()
    baseline(flag, value, model.config).apply(model)
    return model


MODELS = {
    "untouched": lambda: tiny.model("phi"),
    "learned positions": lambda: tiny.model("gpt2"),
    "eager": lambda: tiny.model(attn_implementation="eager"),
    "sliding cache": lambda: tiny.model("mistral", sliding_window=16, num_key_value_heads=2),
    "recurrent": lambda: tiny.model("mamba", attn_implementation="eager", state_size=4),
    "ring of depth 2": tiny.converted,
    "calibrated": tiny.calibrated,
    "sectors": lambda: tiny.with_sectors(exact_length=102),
    "window": lambda: with_baseline("sliding_window", 20),
    "read whole": lambda: with_baseline("dynamic_ntk", 2),
}


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_no_branch_sees_another(kind, monkeypatch):
    monkeypatch.setattr("eval.scoring.reading.PIECE", 32)
    model, text = MODELS[kind](), tiny.tokens(1, 100)[0].tolist()
    asked, want = [], []
    for number in range(7):
        prompt, answer = tiny.tokens(1, 1 + 2 * number, seed=number + 1)[0].tolist(), []
        losses = []
        for step in range(3):  # the likeliest tokens, but for the last of every other answer
            logits = model(torch.tensor([text + prompt + answer])).logits[0, -1]
            answer.append(int(logits.topk(2).indices[int(step == 2 and number % 2)]))
            losses.append(-logits.log_softmax(-1)[answer[-1]].item())
        asked.append(Branch(prompt, answer))
        want.append(sum(losses) / 3)

    scores = score_branches(model, text, asked, score_text=True)
    assert [answer.loss for answer in scores.answers] == pytest.approx(want, abs=2e-4)
    assert [answer.exact for answer in scores.answers] == [n % 2 == 0 for n in range(7)]
    ids = torch.tensor([text])
    assert len(scores.text) == 99
    assert -scores.text.mean().item() == pytest.approx(model(ids, labels=ids).loss.item(), 1e-5)


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_each_branch_generates_what_it_would_alone(kind):
    model, text = MODELS[kind](), tiny.tokens(1, 100)[0].tolist()
    prompts = [tiny.tokens(1, 1 + 2 * n, seed=n + 1)[0].tolist() for n in range(5)]

    def is_done(tokens):
        return tokens[-1] % 3 == 0

    want = [[] for _ in prompts]
    for prompt, output in zip(prompts, want, strict=True):
        while len(output) < 4 and not (output and is_done(output)):
            output.append(int(model(torch.tensor([text + prompt + output])).logits[0, -1].argmax()))
    assert len(set(map(len, want))) > 1
    asked = [Branch(prompt, [7, 8, 9][: 1 + n % 3]) for n, prompt in enumerate(prompts)]
    scores, outputs = zip(*SharedText(model, text, 13).answer(asked, 4, is_done), strict=True)
    assert list(outputs) == want
    assert list(scores) == score_branches(model, text, asked).answers
