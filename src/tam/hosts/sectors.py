"""Seeing which blocks of a text (sectors) a model chooses to read, and so what it can see."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from tam.attention.config import TorusConfig
from tam.attention.long.cache import horizon_of
from tam.attention.long.selector import NO_BLOCK
from tam.hosts.architectures import is_supported
from tam.hosts.conversions import conversions, tori
from tam.hosts.sliding import global_layers, shared_window
from tam.support.modes import swapped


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
