"""How long a model takes on this machine, from a short probe."""

from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedModel

from eval.core.measure import seconds
from eval.scoring.reading import PIECE, logits_at
from tam.hosts.context import trained_length
from tam.hosts.conversions import conversions

PROBE_SECONDS = 1.0
ATTENTION_SLOWDOWN = 1.5  # of its arithmetic, against that of a linear layer


@dataclass(frozen=True)
class Pace:
    token: float  # seconds for a token of a short text, with no logits
    logits: float  # and for its logits
    step: float  # for a call on one token
    doubling: float  # the length at which attention costs as much as all else

    @staticmethod
    @torch.no_grad()
    def of(model: PreTrainedModel) -> "Pace":
        def time(length: int, wanted: int = 1) -> float:
            ids = torch.zeros(1, length, dtype=torch.long, device=model.device)
            places = torch.arange(wanted, device=model.device)
            return seconds(partial(logits_at, model, ids, places), model.device)

        config = model.config.get_text_config()
        step, length = min(time(1) for _ in range(3)), 64
        most = min(PIECE, trained_length(config) or PIECE)
        while (plain := time(min(length, most))) < PROBE_SECONDS + 10 * step and length < most:
            length *= 2
        length = min(length, most)
        scored = time(length, length)
        plain = min(plain, scored, time(length))  # a first call also pays for its memory
        weights = model.num_parameters(exclude_embeddings=True)
        stacked = sum(layer.depth - 1 for layer in conversions(model).values())
        width = (config.num_hidden_layers + stacked) * config.hidden_size
        doubling = weights / (ATTENTION_SLOWDOWN * width)
        token = plain / length / (1 + length / doubling)
        return Pace(token, (scored - plain) / length, step, doubling)

    def reading(self, tokens: float, length: float, scored: bool = False) -> float:
        """Seconds for so many tokens, in texts of this length."""
        return tokens * (self.token * (1 + length / self.doubling) + self.logits * scored)
