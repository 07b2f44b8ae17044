"""Perplexity on the synthetic sequences, at any length and period."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Result
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of
from eval.scoring.likelihood import logprobs_of
from eval.scoring.reading import by_length
from eval.tasks.perplexity import Perplexity, score_windows
from tam.data.lookup import HOPS, Lookup
from tam.data.synthetic import Kind, Signal, synthetic
from tam.data.windows import unmarked
from tam.hosts.context import trained_length
from tam.models.lengths import length_limit
from tam.models.scratch import ToroidalLMConfig
from tam.support.errors import TamError


@dataclass(kw_only=True)
class Synthetic(Evaluator):
    """Perplexity on held-out synthetic sequences, of any length and period.

    Args:
        kind: periodic, sinusoidal, or multikey or multihop, in which only answers are scored.
        period: Tokens after which a sequence repeats.
        noise: As in training.
        vocab_size: Number of different tokens. None: all of a model trained from scratch.
        length: Tokens scored per sequence. None: the length that the model was trained on.
        sequences: How many to score.
        batch_size: Sequences per batch. None: by the device.
    """

    kind: Kind = "periodic"
    period: int = 16
    noise: float = 0.1
    vocab_size: int | None = None
    length: int | None = None
    sequences: int = 128
    batch_size: int | None = None

    task = "synthetic"
    topic = "Quality"
    declared = {
        "perplexity": Metric("perplexity on synthetic sequences", "lower", logarithm="loss")
    }
    headline = tuple(declared)
    pairs = staticmethod(Perplexity.pairs)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("length", "sequences", "batch_size")

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        if settings.get("kind") in HOPS:
            lookup = Lookup(settings["kind"], settings["vocab_size"], 0)
            return {"perplexity": lookup.guessing(settings["length"] + 1)}
        return {"perplexity": settings["vocab_size"]}

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None:
            self._signal(config)

    def _signal(self, config: PreTrainedConfig) -> Signal | Lookup:
        if self.vocab_size is None and not isinstance(config, ToroidalLMConfig):
            raise TamError("A pretrained model needs --vocab_size: how many of its tokens to use.")
        size = self.vocab_size or config.vocab_size
        if size > config.vocab_size:
            raise TamError(f"--vocab_size {size} is more than the model's {config.vocab_size}.")
        return synthetic(self.kind, self.period, size, self.noise, self.seed)

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        signal, length = self._signal(model.config), self.length or trained_length(model.config)
        if length is None:
            raise TamError("This model declares no context length. Give --length.")
        length_limit(model, length, "--length")
        examples = {
            str(index): {"ids": signal.sequence("test", index, length + 1), "context": 1}
            for index in range(self.sequences)[: self.limit]
        }
        batches = by_length(model, self.batch_size, lambda _: length)
        is_lookup = isinstance(signal, Lookup)
        score = partial(_score_answers, model) if is_lookup else partial(score_windows, model, None)
        rows = journal.rows(examples, score, batches, "Sequences")
        nll, tokens = ([row[name] for row in rows] for name in ("nll", "tokens"))
        metrics = statistics.perplexity(nll, tokens) | {"tokens": sum(tokens)}
        if is_lookup:
            metrics["accuracy"] = sum(row["correct"] for row in rows) / sum(tokens)
        return Result(
            metrics=metrics,
            n=len(rows),
            data=digest_of(examples),
            resolved={"length": length, "vocab_size": signal.vocab_size},
            samples=rows,
        )


def _score_answers(model: PreTrainedModel, batch: list[dict[str, Any]]) -> list[Row]:
    marked = np.stack([example["ids"] for example in batch])
    tokens, answers, _ = (torch.from_numpy(x).to(model.device) for x in unmarked(marked))
    logits, targets = model(tokens[:, :-1]).logits.float(), tokens[:, 1:]
    losses, correct = -logprobs_of(logits, targets), logits.argmax(-1) == targets
    return [
        {"nll": float(loss[own].sum()), "tokens": int(own.sum()), "correct": int(right[own].sum())}
        for loss, right, own in zip(losses, correct, answers, strict=True)
    ]
