"""A whole model's speed, beside the same model with ordinary attention."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Scores
from eval.core.journal import Journal
from eval.core.measure import peak_megabytes, seconds
from eval.scoring.reading import logits_at
from eval.tasks.settings import SpeedSettings
from tam.hosts.architectures import architecture_of, attention_of, blocks_of, is_supported
from tam.hosts.bridge import ordinary_twin
from tam.hosts.caches import cache_bytes
from tam.hosts.conversions import tori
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
        memory = _memory(model, ids)  # and a warm-up
        turns = [self._turn(model, ids) for _ in range(self.repeats)[: self.limit]]
        return Scores(
            metrics=_medians(turns) | memory,
            n=len(turns),
            data=digest_of([length, self.new_tokens, self.batch_size]),
            resolved={"length": length},
            samples=[{"id": str(number), **turn} for number, turn in enumerate(turns, start=1)],
        )

    def _turn(self, model: PreTrainedModel, ids: torch.Tensor) -> dict[str, float]:
        """The contenders alternate at every token, so that a drifting machine slows both alike."""
        prefixes = ("", ORDINARY) if tori(model) else ("",)
        generations = {prefix: _steps(model, ids) for prefix in prefixes}
        times: dict[str, list[float]] = {prefix: [] for prefix in prefixes}
        for _ in range(1 + self.new_tokens):
            for prefix, generation in generations.items():
                with _ordinary(model) if prefix == ORDINARY else nullcontext():
                    times[prefix].append(seconds(generation.__next__, model.device))
        rates = {}
        for prefix, (prefill, *decode) in times.items():
            rates[f"{prefix}prefill_tokens_per_sec"] = ids.numel() / prefill
            rates[f"{prefix}decode_tokens_per_sec"] = len(ids) * len(decode) / sum(decode)
        return rates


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


def _memory(model: PreTrainedModel, ids: torch.Tensor) -> dict[str, float]:
    """Tensors' peak while the prompt is read, beyond the weights; and the cache after it."""
    found = {}
    for prefix in ("", ORDINARY) if tori(model) else ("",):
        with _ordinary(model) if prefix else nullcontext():
            steps = _steps(model, ids)
            if (peak := peak_megabytes(steps.__next__, model.device)) is not None:
                found[f"{prefix}peak_memory_mb"] = peak
            if is_supported(model.config):
                found[f"{prefix}cache_mb"] = cache_bytes(next(steps)) / 1e6
    return found


def _steps(model: PreTrainedModel, ids: torch.Tensor) -> Iterator[Any]:
    """Reads the prompt at the first step, and one new token at each later one. Yields the cache."""
    cache = None
    while True:
        last = torch.tensor([ids.shape[1] - 1], device=ids.device)
        logits, cache = logits_at(model, ids, last, cache, keep_cache=True)
        following = logits.argmax(-1)
        # A model without a cache reads everything again.
        ids = torch.cat([ids, following], dim=1) if cache is None else following
        yield cache


@contextmanager
def _ordinary(model: PreTrainedModel) -> Iterator[None]:
    name, blocks = architecture_of(model.config).attention, blocks_of(model)
    with ExitStack() as stack:
        for layer in tori(model):
            stack.enter_context(
                swapped(blocks[layer], name, ordinary_twin(attention_of(model, layer)))
            )
        yield
