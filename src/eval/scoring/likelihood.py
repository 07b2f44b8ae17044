"""The log-probability of each token of a text."""

from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from eval.scoring.reading import read, reads_in_pieces, right_padded


def token_logprobs(
    model: PreTrainedModel, sequences: Sequence[Sequence[int]], starts: Sequence[int]
) -> list[Tensor]:
    """Return each sequence's token log-probabilities, from its index in `starts` (≥ 1) on."""
    ids, first = right_padded(sequences, model.device), min(starts)
    whole = not reads_in_pieces(model, ids.shape[1] - 1)
    scores = read(
        model, ids[:, :-1], whole=whole, targets=ids[:, first:], keep_cache=False
    ).logprobs
    return [
        row[start - first : len(sequence) - first].double()
        for row, sequence, start in zip(scores, sequences, starts, strict=True)
    ]
