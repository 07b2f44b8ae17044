"""Prepares a model's block selector, and shows which blocks (sectors) it chooses to read."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tam.attention.config import TorusConfig
from tam.attention.long.cache import horizon_of
from tam.attention.long.selector import NO_BLOCK, BlockSelector
from tam.hosts.architectures import is_supported
from tam.hosts.conversions import conversions, tori
from tam.hosts.sliding import global_layers, shared_window
from tam.support.modes import evaluating, swapped

SAMPLE = 1024  # tokens of the vocabulary, over which the mean value is taken


class _Reached(Exception):
    """Ends a forward pass early, once it has reached the selector."""


@torch.no_grad()
def centre_selectors(model: PreTrainedModel, layers: Iterable[int]) -> None:
    """Centre the selectors of these layers on the values of tokens from all over the vocabulary."""

    def centre(selector: BlockSelector, args: tuple[Tensor]) -> None:
        selector.centre(*args)
        raise _Reached

    converted = tori(model)
    for selector in filter(None, (converted[layer].voter for layer in layers)):
        ids = torch.linspace(0, model.config.vocab_size - 1, SAMPLE).long().view(-1, 16)
        with selector.register_forward_pre_hook(centre), evaluating(model), suppress(_Reached):
            model.base_model(input_ids=ids.to(model.device), use_cache=False)


class Choice(NamedTuple):
    """The blocks that the last tokens of one forward pass chose, in a batch of one text."""

    size: int  # tokens in a block
    chosen: Tensor  # (1, Nq, k), best first

    def blocks(self, query: int) -> list[range]:
        """Return the positions in each block that a query chose. −1 is the pass's last token."""
        own = self.chosen[0, query].tolist() if -query <= self.chosen.shape[1] else []
        return [range(x * self.size, (x + 1) * self.size) for x in own if x != NO_BLOCK]


@contextmanager
def recording_choices(model: PreTrainedModel) -> Iterator[list[Choice]]:
    """Collect the choices of the passes in this block. A pass within `exact_length` makes none."""
    found: list[Choice] = []

    def record(size: int, chosen: Tensor) -> None:
        found.append(Choice(size, chosen))

    with ExitStack() as stack:
        for torus in [x for x in tori(model).values() if x.voter is not None][:1]:
            stack.enter_context(
                swapped(torus.voter, "on_choice", partial(record, torus.config.sector_size))
            )
        yield found


def is_visible(model: PreTrainedModel, key: int, query: int, blocks: Sequence[range]) -> bool:
    """Say whether some layer lets a query see a key, given the blocks that the query chose."""

    def shows(config: TorusConfig) -> bool:
        if key < config.anchors:
            return True
        if config.sectors and query >= config.exact_length:
            return query - key < (config.collar or 0) or any(key in block for block in blocks)
        return (horizon := horizon_of(config)) is None or query - key <= horizon

    converted, window = conversions(model), shared_window(model.config)
    if is_supported(model.config) and converted.keys() >= {*global_layers(model.config)}:
        return any(map(shows, converted.values()))
    return window is None or query - key < window
