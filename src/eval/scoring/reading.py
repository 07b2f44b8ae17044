"""Feeding tokens to any causal language model, in pieces and for only the logits needed."""

import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tam.hosts.caches import CACHE
from tam.hosts.replace import length_dependent_rotary

PIECE = 1024  # tokens read at once through the KV cache, so that memory grows linearly
TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 8192}


def reads_in_pieces(model: Any) -> bool:
    """Whether going on from a KV cache is exact. It is not for recurrent models, for rotary
    frequencies that follow the length, or, for all we know, for a model's own remote code."""
    return not (
        getattr(model, "_is_stateful", False)
        or length_dependent_rotary(model.config.get_text_config())
        or not type(model).__module__.startswith(("transformers.", "tam."))
        or "logits_to_keep" not in inspect.signature(model.forward).parameters
    )


def logits_at(
    model: Any, ids: Tensor, positions: Tensor, cache: Any = None, keep_cache: bool = False
) -> tuple[Tensor, Any]:
    """Float32 logits (B, positions, vocabulary) for `ids`, which follow `cache`; and the cache."""
    options = {"use_cache": keep_cache or cache is not None}
    if cache is not None:
        options[CACHE] = cache
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        out = model(input_ids=ids, logits_to_keep=positions, **options)
        return out.logits.float(), out.get(CACHE)
    out = model(input_ids=ids, **options)
    return out.logits[:, positions].float(), None


def right_padded(sequences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """A causal model never sees what follows, so this needs no mask and keeps offsets true."""
    rows = [torch.as_tensor(sequence, dtype=torch.long) for sequence in sequences]
    return pad_sequence(rows, batch_first=True).to(device)


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """How many tokens all the sequences start with."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))))


def by_length(
    model: Any, batch_size: int | None, length: Callable[[Any], int]
) -> Callable[[Sequence[Any]], list[list[int]]]:
    """Batches of similar length, longest first: `batch_size` each, or else by a token budget."""
    budget = TOKENS_PER_BATCH.get(model.device.type, TOKENS_PER_BATCH["cpu"])

    def batches(examples: Sequence[Any]) -> list[list[int]]:
        order, groups = sorted(range(len(examples)), key=lambda i: -length(examples[i])), []
        while order:
            size = batch_size or max(1, budget // max(1, length(examples[order[0]])))
            groups.append(order[:size])
            order = order[size:]
        return groups

    return batches
