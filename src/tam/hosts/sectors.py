"""Prepares a model's block selector, and shows which blocks (sectors) it chooses to read."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tam.attention.config import TorusConfig
from tam.attention.long.cache import horizon_of
from tam.attention.long.selector import NO_BLOCK
from tam.hosts.architectures import is_supported, read_up_to
from tam.hosts.conversions import conversions, tori
from tam.hosts.sliding import global_layers, shared_window
from tam.support.modes import evaluating, swapped

SAMPLE = 1024  # tokens of the vocabulary, over which the mean value is taken
OPENER = "It is so"  # what follows this in a rendered conversation is full stops and the template


def prepare_selectors(
    model: PreTrainedModel, layers: Iterable[int], tokenizer: PreTrainedTokenizerBase | None
) -> None:
    """Fit the new selectors of these layers to the model's vocabulary and its chat template.

    A template's tokens end every question, and are rare in the text, so they would draw the
    selector to the prompt's opening. They get the index key of a full stop, which is common.
    """
    converted = tori(model)
    for layer in layers:
        if (selector := converted[layer].voter) is None:
            continue
        if tokenizer is not None and tokenizer.chat_template:
            selector.equate(_values(model, layer, _between_turns(tokenizer))[:, :, 1:])
        sample = torch.linspace(0, model.config.vocab_size - 1, SAMPLE).long().view(-1, 16)
        selector.centre(_values(model, layer, sample))


def _between_turns(tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """Return the ids (1, N) of one word, and then of turns that each say only a full stop."""
    turns = (("user", f"{OPENER}."), ("assistant", "."), ("user", "."))
    messages = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    parts = tokenizer([OPENER, str(text).partition(OPENER)[2]], add_special_tokens=False)
    word, template = parts["input_ids"]
    return torch.tensor([[word[0], *template]])


def _values(model: PreTrainedModel, layer: int, ids: Tensor) -> Tensor:
    """Return the values (B, Hkv, N, E) that a layer's selector gets for these tokens."""
    selector, seen = tori(model)[layer].voter, []
    assert selector is not None
    with selector.register_forward_pre_hook(lambda _, args: seen.extend(args)), evaluating(model):
        read_up_to(model, layer, ids.to(model.device))
    return seen[0]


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
