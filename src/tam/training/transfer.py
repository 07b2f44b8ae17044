"""Attention transfer: each converted layer learns to reproduce the original layer's output."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tam.hosts.architectures import architecture_of, attention_of, blocks_of
from tam.support.modes import swapped
from tam.training.losses import relative_error

# The learning rate for a layer that the swap has ruined, in a base model up to this width.
FULL_RATE, FULL_RATE_WIDTH = 2e-3, 768
RUINED = 0.3  # a relative squared error


def safe_rate(error: float, width: int) -> float:
    """Return a layer's peak learning rate for transfer, scaled by its error just after the swap.

    Adam's steps do not shrink near the optimum. In a layer that the swap has hardly changed, large
    steps do more harm than the swap did.
    """
    return FULL_RATE * min(1, FULL_RATE_WIDTH / width) * min(1, error / RUINED)


def with_random_tokens(tokens: Tensor, share: float, vocabulary: int) -> Tensor:
    """Replace about this share of the tokens by ids that are drawn evenly from the vocabulary.

    Transfer's target is the original layer's output, which exists for any input, sensible or not.
    """
    is_replaced = torch.rand(tokens.shape, device=tokens.device) < share
    return torch.where(is_replaced, torch.randint_like(tokens, vocabulary), tokens)


def transfer_errors(
    model: PreTrainedModel,
    originals: Mapping[int, nn.Module],
    untouched: AbstractContextManager[None],
    tokens: Tensor,
    present: Tensor | None,
    recompute: bool,
) -> dict[int, Tensor]:
    """Return each layer's error against its original, on the original model's hidden states.

    With `recompute`, backward runs each layer again, so that only one holds its activations.
    """
    calls: dict[int, tuple[Any, Any, Tensor]] = {}

    def record(layer: int, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls[layer] = (args, kwargs, output[0])

    model.eval()  # dropout would only blur the target
    base, name = model.base_model, architecture_of(model.config).blocks
    needed = blocks_of(model)[: max(originals) + 1]
    with torch.no_grad(), untouched, swapped(base, name, needed), ExitStack() as hooks:
        for layer, original in originals.items():
            hook = partial(record, layer)
            hooks.enter_context(original.register_forward_hook(hook, with_kwargs=True))
        base(input_ids=tokens, use_cache=False)
    counts = 1 if present is None else present[..., None]

    def error(layer: int) -> Tensor:
        args, kwargs, target = calls[layer]
        output = attention_of(model, layer)(*args, **kwargs)[0]
        return relative_error(output * counts, target * counts).mean()

    if recompute and torch.is_grad_enabled():  # `tokens` tells it whose autocast to restore
        again = partial(checkpoint, lambda layer, _: error(layer), use_reentrant=False)
        return {layer: again(layer, tokens) for layer in calls}
    return {layer: error(layer) for layer in calls}
