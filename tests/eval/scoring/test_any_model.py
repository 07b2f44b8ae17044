"""Scoring takes any causal language model, also those whose cache is not keys and values."""

from types import SimpleNamespace

import pytest
import torch

import tiny
from eval.scoring import likelihood
from eval.scoring.choices import ChoiceScorer, Question
from eval.scoring.generation import generate
from eval.scoring.reading import by_length, reads_in_pieces

OTHERS = {
    "gemma2": {"num_key_value_heads": 2, "sliding_window": 12, "final_logit_softcapping": 2.0},
    "bloom": {},
    "mamba": {},
    "rwkv": {},
    "jamba": {
        "num_key_value_heads": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
    },
    "openai-gpt": {},
}


@pytest.fixture(params=OTHERS)
def model(request):
    with torch.no_grad():
        yield tiny.model(request.param, attn_implementation="eager", **OTHERS[request.param])


def logprobs(model, ids):
    """Of each token but the first, by one plain pass."""
    ids = torch.as_tensor(ids)
    return model(ids[None, :-1]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def test_a_text_is_read_as_the_model_reads_it_whole(model, monkeypatch):
    monkeypatch.setattr("eval.scoring.reading.PIECE", 16)
    ids = tiny.tokens(1, 50)[0]
    got, _ = likelihood.token_logprobs(model, [ids, ids[:20]], [1, 5])
    torch.testing.assert_close(got.float(), logprobs(model, ids), atol=1e-4, rtol=0)
    assert reads_in_pieces(model, 200) == (model.config.model_type in ("gemma2", "bloom"))


def test_choices_after_a_shared_prefix_are_scored_as_alone(model):
    prefix = tiny.tokens(1, 20)[0].tolist()
    questions = [Question(prefix + ending, [[5], [6]]) for ending in ([7, 8], [9, 10, 11, 12])]
    want = [[logprobs(model, q.context + c)[-1].item() for c in q.choices] for q in questions]
    got = ChoiceScorer(model, questions, None).logprobs(questions)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def test_batched_generation_is_greedy_on_each_prompt(model):
    prompts = [tiny.tokens(1, n, n)[0].tolist() for n in (5, 9)]
    for prompt, got in zip(prompts, generate(model, prompts, 4, stop=[]), strict=True):
        logits = model(torch.tensor([prompt + got[:-1]])).logits[0, -4:]
        assert got == logits.argmax(-1).tolist()


def test_batches_count_each_row_s_copy_of_the_prefix(monkeypatch):
    model = SimpleNamespace(device=torch.device("cuda"), config=tiny.model().config)
    card = SimpleNamespace(total_memory=24e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    alone, after = (by_length(model, None, int, prefix)([48] * 500) for prefix in (0, 2000))
    assert (len(alone[0]), len(after[0])) == (170, 8)
    small, huge = (by_length(model, 64, int)([length] * 500) for length in (48, 16384))
    assert (len(small[0]), len(huge[0])) == (64, 4)
