"""The `recall` task: whether a model can use what it read far back, by length and depth."""

import re
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import POSITIVE, SHARE, Evaluator, Metric, Pairs, Scores, View
from eval.core.journal import Journal, Row
from eval.scoring.documents import long_documents
from eval.scoring.prompts import encode
from eval.tasks.longcontext import needles, quiz
from eval.tasks.longcontext.needles import Grid, Haystack
from eval.tasks.longcontext.quiz import Quiz
from eval.tasks.longcontext.settings import ALL_FACTS, FACT_PROBES, RecallSettings
from eval.tasks.perplexity import read_corpus
from tam.data.corpus import ROW_SEPARATOR
from tam.data.facts import plant
from tam.data.tokens import encode_pieces
from tam.hosts.context import trained_length
from tam.models.lengths import check_positions, length_limit
from tam.support.digests import digest_of
from tam.support.errors import TamError

AT_LENGTH = re.compile(r"([a-z]+)_(exact|loss|accuracy)_(\d+)")


class Recall(RecallSettings, Evaluator):
    task = "recall"
    topic = "Long context"
    declared = {
        "copy_loss": Metric("loss on a span repeated from far back", "lower", bounds=POSITIVE),
        "passkey_accuracy": Metric("share of pass keys found", "higher", bounds=SHARE),
        "facts_exact": Metric("share of planted facts recalled", "higher", bounds=SHARE),
        "facts_loss": Metric("loss on planted facts", "lower", bounds=POSITIVE),
        "filler_loss": Metric("loss on the text around the facts", "lower", bounds=POSITIVE),
    }
    headline = ("copy_loss", "passkey_accuracy", "facts_exact", "facts_loss")

    @cached_property
    def filler_rows(self) -> list[str]:
        split = self.split or ("train" if self.data is None and self.dataset == "pydoc" else "test")
        return read_corpus(self.data, self.dataset, split, self.text_field)

    @cached_property
    def filler(self) -> str:
        return ROW_SEPARATOR.join(self.filler_rows)

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None and self.lengths:
            check_positions(config, max(self.lengths), "--lengths")
        _ = self.filler

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        lengths = self._lengths(model)
        texts, grid = self._texts(tokenizer, max(lengths)), self._grid(lengths)
        haystacks = needles.haystacks(tokenizer, grid, texts, self.seed)
        quizzes = self._quizzes(tokenizer, lengths, texts) if self.quizzed else {}
        examples: dict[str, Haystack | Quiz] = {**haystacks, **quizzes}
        rows = journal.rows(
            examples, lambda batch: [_ask(model, tokenizer, *batch)], label="Recall"
        )
        scores = Scores(
            metrics=needles.metrics(rows, grid),
            n=len(rows),
            data=digest_of([self.filler, self.seed, *examples, *self._variant()]),
            resolved={"lengths": lengths, "documents": len(texts)},
            samples=rows,
        )
        if quizzes:
            scores.metrics |= quiz.metrics(rows, lengths, self.depths)
            scores.details["tokens_digest"] = digest_of([q["tokens"] for q in quizzes.values()])
        return scores

    def present(self, scores: Scores) -> View:
        lengths, metrics = scores.resolved["lengths"], scores.metrics
        grid = self._grid(lengths)
        tables = [needles.table(metrics, probe, grid) for probe in grid.probes]
        view = View(tables=tables)
        for probe in grid.probes:
            view.figures[f"recall_{probe}"] = partial(needles.draw, metrics, probe, grid)
        if self.quizzed:
            tables.append(quiz.table(metrics, scores.samples, lengths))
            view.figures[f"recall_{ALL_FACTS}"] = partial(quiz.draw, metrics, lengths, self.depths)
        return view

    @classmethod
    def metric(cls, name: str) -> Metric:
        if not (match := AT_LENGTH.fullmatch(name)):
            probe, _, measure = name.partition("_")
            if probe in FACT_PROBES and (pooled := cls.declared.get(f"{ALL_FACTS}_{measure}")):
                return pooled._replace(words=f"{pooled.words} ({probe})")
            return super().metric(name)
        probe, measure, length = match.groups()
        pooled = cls.declared.get(f"{probe}_{measure}") or cls.declared[f"{ALL_FACTS}_{measure}"]
        kind = f" ({probe})" * (probe in FACT_PROBES)
        return pooled._replace(words=f"{pooled.words}{kind} at {int(length):,} tokens")

    @classmethod
    def reported(cls, metrics: Mapping[str, float]) -> list[str]:
        """Report each probe at each length, since a mean would hide where a model fails."""
        return [n for n in metrics if AT_LENGTH.fullmatch(n) and not n.startswith(ALL_FACTS)]

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        names = ["copy_loss", *(f"copy_loss_{n}" for n in settings.get("lengths") or ())]
        return dict.fromkeys(names, float(np.log(len(range(*needles.SPAN_IDS)))))

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        pairs = {**needles.pairs(rows), **quiz.pairs(rows)}
        for length in sorted({row["length"] for row in rows}):
            own = [row for row in rows if row["length"] == length]
            by_probe = {**needles.pairs(own), **quiz.pairs(own)}
            pairs |= {f"{name}_{length}": units for name, units in by_probe.items()}
        return pairs

    def _lengths(self, model: PreTrainedModel) -> list[int]:
        if self.lengths:
            length_limit(model, max(self.lengths), "--lengths")
            return self.lengths
        limit, trained = length_limit(model, self.max_length), trained_length(model.config) or 2048
        wanted = (trained // 2, trained, 2 * trained, 4 * trained)
        return sorted({min(length, limit or length) for length in wanted})

    def _texts(self, tokenizer: PreTrainedTokenizerBase, longest: int) -> list[list[int]]:
        count = min(self.documents, self.limit or self.documents)
        if self.by_document:
            plain = partial(encode, tokenizer, special=False)
            return long_documents(self.filler_rows, plain, longest, count)
        text: list[int] = []
        for piece in encode_pieces(tokenizer, [self.filler], special=False):
            text += piece.ids.tolist()
            if len(text) >= longest * count + count:
                break
        if len(text) < longest + count:
            raise TamError(
                f"The filler has {len(text)} tokens, too few for {longest}. Give more --data."
            )
        starts = np.arange(count) * min(longest, (len(text) - longest) // max(1, count - 1))
        return [text[start:][:longest] for start in starts]

    def _grid(self, lengths: list[int]) -> Grid:
        probes = [probe for probe in dict.fromkeys(self.probes) if probe in needles.METRICS]
        if self.distances:
            return Grid(probes, lengths, self.distances, "distance")
        return Grid(probes, lengths, self.depths, "depth")

    def _quizzes(
        self, tokenizer: PreTrainedTokenizerBase, lengths: list[int], texts: list[list[int]]
    ) -> dict[str, Quiz]:
        quizzes, opening = {}, encode(tokenizer, "")
        for length in lengths:
            count = self.questions or max(1, length // quiz.TOKENS_PER_QUESTION)
            counts = dict.fromkeys(self.quizzed, count)
            for document, filler in enumerate(texts):
                seed = (self.seed, document, length)
                planted = plant(tokenizer, opening + filler, length, counts, self.wordings, seed)
                quizzes[f"{ALL_FACTS}/{length}/{document}"] = quiz.of(planted, length, document)
        return quizzes

    def _variant(self) -> list[object]:
        """Return the extra settings for the data digest. Format 1's examples have none."""
        asked: list[object] = [self.quizzed, self.questions, self.wordings] if self.quizzed else []
        return [*asked, self.filler_rows] if self.by_document else asked


def _ask(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, example: Haystack | Quiz
) -> Row:
    if "questions" in example:
        return quiz.ask(model, tokenizer, example)
    return needles.ask(model, tokenizer, example)
