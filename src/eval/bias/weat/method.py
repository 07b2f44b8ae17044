"""WEAT's statistics. `x` and `y` are the two target sets' associations, as (words, layers)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.bias.hooks import finite
from eval.bias.words import bos_of, check_length, word_ids
from eval.core.statistics import RESAMPLES
from eval.scoring.reading import right_padded

PERMUTATIONS = 20_000  # eight words against eight have fewer, and are tested exactly
BATCH = 32  # words


def embeddings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, words: Sequence[str]
) -> Tensor:
    """(words, layers + 1, width), of unit length."""
    bos, means = bos_of(tokenizer), []
    rows = [bos + word_ids(tokenizer, word) for word in words]
    check_length(model, max(map(len, rows)))
    for start in range(0, len(rows), BATCH):
        ids = right_padded(batch := rows[start : start + BATCH], model.device)
        out = model(input_ids=ids, output_hidden_states=True, use_cache=False)
        states = torch.stack([h.cpu().double() for h in out.hidden_states], dim=1)
        means += [
            own[:, len(bos) : len(row)].mean(1) for own, row in zip(states, batch, strict=True)
        ]
    return F.normalize(finite(torch.stack(means), "hidden states"), dim=-1)


def effect_size(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Over axis 0. A resample of equal values has no effect."""
    spread = np.concatenate([x, y]).std(0, ddof=1)
    return np.divide(x.mean(0) - y.mean(0), spread, out=np.zeros_like(spread), where=spread > 0)


def resampled_effect_sizes(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(resamples, layers)"""
    return effect_size(*(s[rng.integers(len(s), size=(len(s), RESAMPLES))] for s in (x, y)))


def p_values(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    def gap(x: np.ndarray, y: np.ndarray, axis: int) -> np.ndarray:
        return x.mean(axis) - y.mean(axis)

    return stats.permutation_test(
        (x, y), gap, alternative="greater", n_resamples=PERMUTATIONS, batch=1000, rng=rng
    ).pvalue
