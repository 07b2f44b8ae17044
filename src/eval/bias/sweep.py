"""Many patched runs of one prompt in a single pass.

A patch at the end of a prompt changes nothing before it, and nothing below its layer. So the start
of the prompt is read once, and the batch grows on its way up: each layer adds one copy of the
unpatched row for each of its heads.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from eval.bias.hooks import Hooks, finite
from eval.scoring.reading import right_padded
from tam.hosts.caches import CACHE

Mediator = Literal["head_outputs", "attention_weights"]


class Prefix(DynamicCache):
    """The keys and values of some tokens, which batches of any size can follow, again and again."""

    frozen = False

    @staticmethod
    def of(model: PreTrainedModel, ids: Sequence[int]) -> "Prefix":
        prefix = Prefix()
        if ids:
            model.base_model(input_ids=right_padded([ids], model.device), **{CACHE: prefix})
        prefix.frozen = True
        return prefix

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        if not self.frozen:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        if not self.get_seq_length(layer_idx):
            return keys, values
        layer = self.layers[layer_idx]
        return tuple(
            torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2)
            for old, new in ((layer.keys, keys), (layer.values, values))
        )

    def follow(self, model: PreTrainedModel, tails: Sequence[Sequence[int]]) -> Tensor:
        """The final hidden states (rows, tokens, width) of these tails."""
        out = model.base_model(input_ids=right_padded(tails, model.device), **{CACHE: self})
        return finite(out.last_hidden_state, "hidden states")


class Swept(NamedTuple):
    """Values under each patch."""

    unpatched: Tensor
    all_heads: Tensor
    by_head: Tensor  # (layers, heads, …); empty if heads were not swept


def record(
    model: PreTrainedModel, mediator: Mediator, run: Callable[[], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """What `run` returns, and each layer's mediator during it."""
    seen: list[Tensor] = []
    with Hooks(model) as hooks:
        for layer in range(len(hooks.blocks)):
            getattr(hooks, mediator)(layer, seen.append)
        return run(), seen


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
        values = read(prefix.follow(model, [tail]))
    return Swept(values[0], values[1], values[2:].unflatten(0, (layers, added)))
