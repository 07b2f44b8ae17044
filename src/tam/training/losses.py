"""The training losses. Each is per sequence, so that any split of a batch has the same mean."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

TOKENS_PER_CHUNK = 512


def language_model_loss(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The mean next-token loss of each row of `tokens` (B, N + 1)."""
    hidden = model.base_model(input_ids=tokens[:, :-1], use_cache=False).last_hidden_state
    return chunked_cross_entropy(model.get_output_embeddings(), hidden, tokens[:, 1:]).mean(1)


def chunked_cross_entropy(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """The loss of each token. Only one chunk's logits exist at a time, in backward too."""

    def loss(states: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(head(states).float(), wanted, reduction="none")

    states, wanted = hidden.flatten(0, 1), targets.flatten()
    if len(wanted) <= TOKENS_PER_CHUNK:
        return loss(states, wanted).view_as(targets)
    chunks = zip(states.split(TOKENS_PER_CHUNK), wanted.split(TOKENS_PER_CHUNK), strict=True)
    losses = [checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat(losses).view_as(targets)


def relative_error(output: Tensor, target: Tensor) -> Tensor:
    """‖output − target‖² / ‖target‖² of each sequence in (B, N, width)."""
    output, target = output.float(), target.float()
    return (output - target).square().sum((1, 2)) / target.square().sum((1, 2)).clamp(min=1e-12)
