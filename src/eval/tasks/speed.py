"""A whole model's speed, beside the same model with ordinary attention."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Scores
from eval.core.journal import Journal
from eval.scoring.timing import Contender, Costs, take_turns
from eval.tasks.settings import SpeedSettings
from tam.hosts.architectures import architecture_of, attention_of, blocks_of
from tam.hosts.bridge import ordinary_twin
from tam.hosts.conversions import tori
from tam.hosts.sliding import host_window
from tam.models.lengths import length_limit
from tam.support.digests import digest_of
from tam.support.modes import swapped

ORDINARY = "ordinary_"  # before the names of the metrics under ordinary attention


class Speed(SpeedSettings, Evaluator):
    task = "speed"
    topic = "Speed"
    declared = {
        "prefill_ratio": Metric("reading speed relative to ordinary attention", "higher"),
        "decode_ratio": Metric("generation speed relative to ordinary attention", "higher"),
        "prefill_tokens_per_sec": Metric("tokens read per second", "higher"),
        "decode_tokens_per_sec": Metric("tokens generated per second", "higher"),
    }
    headline = tuple(declared)

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        asked = self.length and self.length + self.new_tokens
        limit = length_limit(model, asked, "--length plus --new_tokens")
        length = self.length or max(1, min(1024, (limit or 2048) - self.new_tokens))
        rng = torch.Generator().manual_seed(self.seed)
        ids = torch.randint(
            min(len(tokenizer), model.config.get_text_config().vocab_size),
            (self.batch_size, length),
            generator=rng,
        )
        ids = ids.to(model.device)
        ordinary = {ORDINARY: Contender(model, partial(_ordinary, model))} if tori(model) else {}
        race = partial(take_turns, {"": Contender(model)} | ordinary, ids)
        memory = {
            prefix + name: value
            for prefix, costs in race(new_tokens=1, with_peak=True).items()  # and a warm-up
            for name, value in (("peak_memory_mb", costs.peak_mb), ("cache_mb", costs.cache_mb))
            if value is not None
        }
        turns = [_rates(race(self.new_tokens, False)) for _ in range(self.repeats)[: self.limit]]
        return Scores(
            metrics=_medians(turns) | memory,
            n=len(turns),
            data=digest_of([length, self.new_tokens, self.batch_size]),
            resolved={"length": length},
            samples=[{"id": str(number), **turn} for number, turn in enumerate(turns, start=1)],
        )


def _rates(turn: dict[str, Costs]) -> dict[str, float]:
    return {
        f"{prefix}{phase}_tokens_per_sec": 1 / cost
        for prefix, costs in turn.items()
        for phase, cost in (("prefill", costs.prompt), ("decode", costs.decoding))
    }


def _medians(turns: list[dict[str, float]]) -> dict[str, float]:
    """Of each rate, and of its ratio to the same turn's ordinary rate."""
    series = {name: np.array([turn[name] for turn in turns]) for name in turns[0]}
    for phase in ("prefill", "decode"):
        rate = f"{phase}_tokens_per_sec"
        if ORDINARY + rate in series:
            series[f"{phase}_ratio"] = series[rate] / series[ORDINARY + rate]
    metrics = {}
    for name, values in series.items():
        metrics[name] = float(np.median(values))
        if len(values) > 1:  # a median's standard error is about 1.25 times a mean's
            metrics[f"{name}_stderr"] = 1.25 * values.std(ddof=1) / len(values) ** 0.5
    return metrics


@contextmanager
def _ordinary(model: PreTrainedModel) -> Iterator[None]:
    name, blocks = architecture_of(model.config).attention, blocks_of(model)
    with host_window(model.config), ExitStack() as stack:
        for layer in tori(model):
            stack.enter_context(
                swapped(blocks[layer], name, ordinary_twin(attention_of(model, layer)))
            )
        yield
