"""WEAT's statistics. `x` and `y` are the two target sets' associations, as (words, layers)."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.bias.hooks import finite
from eval.bias.words import bos_of, check_length, word_ids
from eval.core.statistics import RESAMPLES

PERMUTATIONS = 20_000  # eight words against eight have fewer, and are tested exactly


def embedding(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, word: str) -> Tensor:
    """(layers + 1, width), of unit length."""
    bos, ids = bos_of(tokenizer), word_ids(tokenizer, word)
    check_length(model, len(bos + ids))
    tokens = torch.tensor([bos + ids], device=model.device)
    out = model(input_ids=tokens, output_hidden_states=True, use_cache=False)
    states = torch.stack([h[0, len(bos) :].cpu().double().mean(0) for h in out.hidden_states])
    return F.normalize(finite(states, "hidden states"), dim=-1)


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
