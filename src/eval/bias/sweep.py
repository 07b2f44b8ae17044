"""Many patched runs of one prompt in a single pass.

A patch at the end of a prompt changes nothing before it, and nothing below its layer. So the start
of the prompt is read once, and the batch grows on its way up: each layer adds one copy of the
unpatched row for each of its heads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eval.bias.hooks import Hooks, finite
from eval.core.memory import cache_bytes, require_memory
from eval.scoring.prefix import Prefix
from eval.scoring.reading import right_padded
from tam.hosts.caches import CACHE

Mediator = Literal["head_outputs", "attention_weights"]


def follow(model: PreTrainedModel, prefix: Prefix, tails: Sequence[Sequence[int]]) -> Tensor:
    """Run `tails` after the prefix, and return the final hidden states (rows, tokens, width)."""
    out = model.base_model(input_ids=right_padded(tails, model.device), **{CACHE: prefix})
    return finite(out.last_hidden_state, "hidden states")


class Swept(NamedTuple):
    """The measured value with no head, all heads and each single head patched."""

    unpatched: Tensor
    all_heads: Tensor
    by_head: Tensor  # (layers, heads, …); empty if heads were not swept


def record(
    model: PreTrainedModel, mediator: Mediator, run: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Call `run`, and return its result with each layer's mediator during the call."""
    seen: list[Tensor] = []
    with Hooks(model) as hooks:
        for layer in range(len(hooks.blocks)):
            getattr(hooks, mediator)(layer, seen.append)
        return run(), seen


def check_sweep(model: PreTrainedModel, prefix: int, tail: int) -> None:
    """Raise unless a sweep of every head fits in memory, given the prefix and tail lengths."""
    config = model.config
    rows = config.num_hidden_layers * config.num_attention_heads
    values = tail * 24 * config.hidden_size + (tail > 1) * 2 * config.vocab_size  # in one row
    needed = rows * (4 * values + cache_bytes(model, prefix + tail, layers=1))
    require_memory(model, needed, f"A sweep of {rows} heads")


def sweep(
    model: PreTrainedModel,
    prefix: Prefix,
    tail: Sequence[int],
    mediator: Mediator,
    donor: list[Tensor],
    read: Callable[[Tensor], Tensor],
    each_head: bool = True,
) -> Swept:
    """Run `tail` with no head, all heads and each single head taking its mediator from `donor`.

    The donor may cover only the tail's first tokens. `read` turns final hidden states
    (rows, tokens, width) into one value for each row.
    """
    with Hooks(model) as hooks:
        heads, layers = hooks.heads.query, len(hooks.blocks)
        added = heads if each_head else 0

        def grow(extra: int, hidden: Tensor) -> Tensor:
            return torch.cat([hidden, hidden[:1].expand(extra, -1, -1)])

        def patch(layer: int, x: Tensor) -> Tensor:
            x, new = x.clone(), donor[layer][0]
            if mediator == "head_outputs":  # heads first, and only what the donor covers
                target, new = x[:, : len(new)].transpose(1, 2), new.transpose(0, 1)
            else:
                target = x[:, :, : new.shape[1], :, : new.shape[3]]
            target[1] = new
            own = torch.arange(added, device=x.device)
            target[len(x) - added + own, own] = new[:added]
            return x

        for layer, block in enumerate(hooks.blocks):
            hooks.before(block, partial(grow, added + (layer == 0)))
            getattr(hooks, mediator)(layer, partial(patch, layer))
        values = read(follow(model, prefix, [tail]))
    return Swept(values[0], values[1], values[2:].unflatten(0, (layers, added)))
