"""Self-Extend (Jin et al. 2024), as a baseline for the ring. It is for evaluation only.

Offsets below `window` are exact. Beyond it, a query at i meets a key at j at the offset
i // group − j // group + window − window // group.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tam.backends import fused
from tam.backends.merge import merge_two
from tam.errors import TamError, check_whole
from tam.hosts.architectures import architecture_of, attention_of
from tam.hosts.context import trained_length
from tam.hosts.replace import length_dependent_rotary
from tam.positions import precise, turn

IMPLEMENTATION = "self_extend"
TILE = 256


def check(config: Any, group: int, window: int) -> None:
    check_whole("--self_extend's group", group)
    check_whole("--self_extend's window", window)
    if architecture_of(config, "Self-Extend").rotary is None or length_dependent_rotary(config):
        raise TamError("--self_extend needs a model with fixed rotary frequencies.")
    if window >= config.max_position_embeddings:
        raise TamError(f"--self_extend's window must be below {config.max_position_embeddings}.")


@contextmanager
def self_extended(model: Any, group: int, window: int) -> Iterator[None]:
    """The model with Self-Extend in every layer."""
    check(model.config, group, window)
    rotary = getattr(model.base_model, str(architecture_of(model.config).rotary))
    attentions: list[Any] = [attention_of(model, i) for i in range(model.config.num_hidden_layers)]
    config = copy.copy(model.config)
    config._attn_implementation = IMPLEMENTATION
    try:
        # The longest input whose largest offset is still one that the model was trained on.
        model.extended_length = ((trained_length(config) or 0) - window + window // group) * group
        for attention in attentions:
            attention.config, attention.self_extend = config, (group, window, [rotary])
        yield
    finally:
        del model.extended_length
        for attention in attentions:
            attention.config = model.config
            del attention.self_extend


def _forward(
    attention: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    group, window, (rotary,) = attention.self_extend
    if not fused.exists_for(q):
        raise TamError(f"--self_extend runs on cpu and cuda, not on {q.device.type}.")
    n_q, n_k = q.shape[2], k.shape[2]
    index = torch.arange(n_k, device=q.device)
    # Left padding takes no position.
    padding = 0 if mask is None else mask[:, 0, -1].int().argmax(-1, keepdim=True)
    position = (index - padding).view(-1, 1, n_k, 1)
    frequencies = precise(rotary.inv_freq, q.device)
    regroup = position // group - position
    far_k = turn(k, regroup * frequencies)
    far_q = turn(q, (regroup[:, :, -n_q:] + window - window // group) * frequencies)

    tiles = []
    for start in range(0, n_q, TILE):
        rows = slice(start, start + TILE)
        first, stop = n_k - n_q + start, min(n_k, n_k - n_q + start + TILE)
        parts = []
        for queries, keys, columns, near in (
            (q, k, slice(max(0, first - window), stop), True),
            (far_q, far_k, slice(0, max(1, stop - window)), False),
        ):
            d = index[first:stop, None] - index[columns]
            visible = ((d >= 0) & (d < window) if near else d >= window)[None, None]
            if mask is not None:
                visible = visible & mask[:, :, rows, columns]
            parts.append(
                _attend(
                    queries[:, :, rows], keys[:, :, columns], v[:, :, columns], visible, scaling
                )
            )
        tiles.append(merge_two(*parts)[0].flatten(1, 2).to(v.dtype))
    return torch.cat(tiles, dim=2).transpose(1, 2), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    q = q.unflatten(1, (k.shape[1], -1))
    bias = torch.where(visible, 0.0, -torch.inf).expand(-1, q.shape[2], -1, -1)
    out, lse = fused.forward(q, k, v, bias, scale)
    return out, lse.masked_fill(~visible.any(-1)[:, None], -torch.inf)


AttentionInterface.register(IMPLEMENTATION, _forward)
