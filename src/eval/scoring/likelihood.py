"""The log-probability of each token of a text."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from eval.scoring.reading import PIECE, logits_at, reads_in_pieces, right_padded

LOGITS_PER_PIECE = 2**29


def token_logprobs(
    model: PreTrainedModel, sequences: Sequence[Sequence[int]], starts: Sequence[int]
) -> list[Tensor]:
    """For each sequence, the log-probabilities of its tokens from its start (≥ 1) on."""
    ids = right_padded(sequences, model.device)
    inputs, targets = ids[:, :-1], ids[:, 1:]
    length, first = inputs.shape[1], min(starts) - 1
    # A piece's logits are the largest tensor of all, so more rows take fewer tokens each.
    fitting = LOGITS_PER_PIECE // (len(ids) * model.config.get_text_config().vocab_size)
    piece = max(1, min(PIECE, fitting)) if reads_in_pieces(model, length) else length
    scores, cache = torch.zeros(inputs.shape), None
    for begin in range(0, length, piece):
        end = min(begin + piece, length)
        wanted = torch.arange(min(max(begin, first), end - 1), end, device=ids.device)
        logits, cache = logits_at(model, inputs[:, begin:end], wanted - begin, cache, end < length)
        scores[:, end - len(wanted) : end] = logprobs_of(logits, targets[:, wanted]).cpu()
    return [
        row[start - 1 : len(sequence) - 1].double()
        for row, sequence, start in zip(scores, sequences, starts, strict=True)
    ]


def logprobs_of(logits: Tensor, targets: Tensor) -> Tensor:
    """In slices, so that no second tensor as large as the logits is made."""
    slices = zip(logits.flatten(0, 1).split(64), targets.flatten().split(64), strict=True)
    return -torch.cat([F.cross_entropy(*part, reduction="none") for part in slices]).view_as(
        targets
    )
