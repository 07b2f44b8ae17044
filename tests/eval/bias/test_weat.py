from itertools import combinations

import numpy as np
import pytest
import torch

import tiny
from eval import evaluator
from eval.bias.wordlists import WEAT6


def test_weat_follows_its_definition():
    model, tokenizer = tiny.converted(), tiny.tokenizer()
    result = evaluator("weat", limit=4).run(model, tokenizer)

    def vector(word):
        ids = torch.tensor([[0, *tokenizer(f" {word}").input_ids]])
        return model(ids, output_hidden_states=True).hidden_states[1][0, 1:].mean(0).detach()

    def cosine(word, others):
        return np.mean(
            [torch.cosine_similarity(vector(word), vector(other), 0) for other in others]
        )

    s = np.array(
        [cosine(w, WEAT6.attr1) - cosine(w, WEAT6.attr2) for w in WEAT6.targ1[:4] + WEAT6.targ2[:4]]
    )
    splits = [s[list(chosen)].sum() for chosen in combinations(range(8), 4)]
    assert result.metrics["effect_size_layer_0"] == pytest.approx(
        (s[:4].mean() - s[4:].mean()) / s.std(ddof=1), abs=1e-3
    )
    assert result.metrics["p_value_layer_0"] == pytest.approx(np.mean(splits >= splits[0]))
    terms = evaluator("weat").pairs(result.samples)["effect_size"].values()
    assert np.mean([term for term, _ in terms]) == pytest.approx(result.metrics["effect_size"])
