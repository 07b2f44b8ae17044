"""A whole model's speed, beside the same model with ordinary attention."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Result
from eval.core.journal import Journal, Row, digest_of
from eval.core.measure import seconds
from eval.scoring.reading import logits_at
from tam.hosts.architectures import architecture_of, attention_of, blocks_of
from tam.hosts.bridge import ordinary_twin
from tam.hosts.conversions import tori
from tam.models.lengths import length_limit
from tam.support.modes import swapped


@dataclass(kw_only=True)
class Speed(Evaluator):
    """Tokens per second when reading a prompt and when generating after it.

    A converted model takes turns with itself under ordinary attention; the ratios are medians over
    those turns.

    Args:
        length: Tokens in the prompt. None: 1,024, or what fits.
        new_tokens: Tokens generated in each turn.
        batch_size: Prompts at once.
        repeats: Timed turns, after one for warming up.
        limit: At most so many turns.
    """

    length: int | None = None
    new_tokens: int = 32
    batch_size: int = 1
    repeats: int = 7

    task = "speed"
    topic = "Speed"
    declared = {
        "prefill_ratio": Metric("reading speed relative to ordinary attention", "higher"),
        "decode_ratio": Metric("generation speed relative to ordinary attention", "higher"),
        "prefill_tokens_per_sec": Metric("tokens read per second", "higher"),
        "decode_tokens_per_sec": Metric("tokens generated per second", "higher"),
    }
    headline = tuple(declared)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("length", "new_tokens", "batch_size", "repeats")

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        asked = self.length and self.length + self.new_tokens
        limit = length_limit(model, asked, "--length plus --new_tokens")
        length = self.length or max(1, min(1024, (limit or 2048) - self.new_tokens))
        rng = torch.Generator().manual_seed(self.seed)
        ids = torch.randint(len(tokenizer), (self.batch_size, length), generator=rng).to(
            model.device
        )
        contenders = {"": nullcontext} | (
            {"ordinary_": lambda: _ordinary(model)} if tori(model) else {}
        )

        turns = range(1 + min(self.repeats, self.limit or self.repeats))
        rows: list[Row] = [
            {"id": str(turn), **self._turn(model, ids, contenders)} for turn in turns
        ][1:]

        series = {name: [row[name] for row in rows] for name in rows[0] if name != "id"}
        for phase in ("prefill", "decode") if tori(model) else ():
            rate = f"{phase}_tokens_per_sec"
            series[f"{phase}_ratio"] = [row[rate] / row[f"ordinary_{rate}"] for row in rows]
        metrics = {}
        for name, values in series.items():
            metrics[name] = float(np.median(values))
            if len(values) > 1:  # a median's standard error is about 1.25 times a mean's
                metrics[f"{name}_stderr"] = 1.25 * np.std(values, ddof=1) / len(values) ** 0.5
        data = digest_of([length, self.new_tokens, self.batch_size])
        return Result(
            metrics=metrics, n=len(rows), data=data, resolved={"length": length}, samples=rows
        )

    def _turn(self, model: PreTrainedModel, ids: torch.Tensor, contenders: dict[str, Any]) -> Row:
        """The contenders alternate at every token, so that a drifting machine slows both alike."""
        generations = {prefix: _steps(model, ids) for prefix in contenders}
        times: dict[str, list[float]] = {prefix: [] for prefix in contenders}
        for _ in range(1 + self.new_tokens):
            for prefix, context in contenders.items():
                with context():
                    times[prefix].append(seconds(generations[prefix].__next__, model.device))
        rates = {}
        for prefix, (prefill, *decode) in times.items():
            rates[f"{prefix}prefill_tokens_per_sec"] = ids.numel() / prefill
            rates[f"{prefix}decode_tokens_per_sec"] = len(ids) * len(decode) / sum(decode)
        return rates


def _steps(model: PreTrainedModel, ids: torch.Tensor) -> Iterator[None]:
    """Reads the prompt at the first step, and one new token at each later one."""
    cache = None
    while True:
        last = torch.tensor([ids.shape[1] - 1], device=ids.device)
        logits, cache = logits_at(model, ids, last, cache, keep_cache=True)
        following = logits.argmax(-1)
        # A model without a cache reads everything again.
        ids = torch.cat([ids, following], dim=1) if cache is None else following
        yield


@contextmanager
def _ordinary(model: PreTrainedModel) -> Iterator[None]:
    name, blocks = architecture_of(model.config).attention, blocks_of(model)
    with ExitStack() as stack:
        for layer in tori(model):
            stack.enter_context(
                swapped(blocks[layer], name, ordinary_twin(attention_of(model, layer)))
            )
        yield
