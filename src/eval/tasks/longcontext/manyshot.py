"""Many-shot classification on TREC, which a base model can do, and do better with more shots."""

import re
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, TypedDict

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import SHARE, Evaluator, Metric, Pairs, Scores, Table, View
from eval.core import statistics
from eval.core.journal import Journal, Row
from eval.output import plots
from eval.output.tables import with_error
from eval.scoring.branches import Branch, score_branches
from eval.scoring.prompts import encode
from eval.tasks.longcontext.longbench import LongBench, records_of
from eval.tasks.longcontext.settings import ManyShotSettings
from tam.data.tokens import encode_following
from tam.hosts.context import trained_length
from tam.models.lengths import check_positions, length_limit
from tam.support.digests import digest_of
from tam.support.errors import TamError
from tam.support.files import field

SHOT = re.compile(r"^Question: *(.+?) *\nType: *(.+?) *$", re.MULTILINE)
MEASURES = ("accuracy", "loss")  # of each answer
AT_LENGTH = re.compile(r"accuracy_(\d+)")


class Shot(NamedTuple):
    question: str
    label: str

    def tokens(self, tokenizer: PreTrainedTokenizerBase) -> Branch:
        cue = f"Question: {self.question}\nType:"
        prompt, whole = (encode_following(tokenizer, x) for x in (cue, f"{cue} {self.label}\n"))
        return Branch(prompt, whole[len(prompt) :])


class Prefix(TypedDict):
    text: list[int]
    shots: int
    branches: list[Branch]  # the held-out questions, each of which follows the text


class ManyShot(ManyShotSettings, Evaluator):
    task = "manyshot"
    topic = "Long context"
    declared = {"accuracy": Metric("accuracy of many-shot classification", "higher", bounds=SHARE)}
    headline = tuple(declared)

    @cached_property
    def pool(self) -> list[Shot]:
        """The distinct labelled questions, in an order that depends on the seed alone."""
        path = None
        if (suite := LongBench(data=self.data, tasks=["trec"])).data is not None:
            path = suite.locate("trec")
            if path is None:
                raise TamError(f"--data {suite.data} has no trec.jsonl.")
        shots: dict[str, Shot] = {}
        for place, record in records_of("trec", path):
            context = field(record, "context", str, place).replace("\r\n", "\n")
            if not (found := SHOT.findall(context)):
                raise TamError(f"{place}: the context has no 'Question:' line with a 'Type:' line.")
            shots |= {question.casefold(): Shot(question, label) for question, label in found}
        ordered = sorted(shots.values())
        return [ordered[i] for i in np.random.default_rng(self.seed).permutation(len(ordered))]

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None and self.lengths:
            check_positions(config, max(self.lengths), "--lengths")
        if len(self.pool) <= self.questions:
            raise TamError(
                f"--questions {self.questions} leaves no shots: there are {len(self.pool)} in all."
            )

    def _lengths(self, model: PreTrainedModel) -> list[int]:
        if self.lengths:
            length_limit(model, max(self.lengths), "--lengths")
            return sorted(set(self.lengths))
        limit, trained = length_limit(model, None), trained_length(model.config) or 2048
        return sorted({trained, min(4 * trained, limit or 4 * trained)})

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        held_out, lengths = self.pool[: self.questions][: self.limit], self._lengths(model)
        branches = [shot.tokens(tokenizer) for shot in held_out]
        rows = journal.rows(
            {str(length): self._prefix(tokenizer, length, branches) for length in lengths},
            lambda batch: [_ask(model, held_out, *batch)],
            label="Prefixes",
        )
        metrics: dict[str, float] = {}
        for name, units in self.pairs(rows).items():
            metrics |= statistics.mean(name, [value for value, _ in units.values()])
        return Scores(
            metrics=metrics,
            n=len(held_out) * len(rows),
            data=digest_of([self.pool, self.questions, self.limit, lengths]),
            resolved={"lengths": lengths},
            samples=rows,
        )

    def present(self, scores: Scores) -> View:
        title, lengths, metrics = "Many-shot TREC", scores.resolved["lengths"], scores.metrics
        lines = [
            (row["id"], row["shots"], *(with_error(metrics, f"{m}_{row['id']}") for m in MEASURES))
            for row in scores.samples
        ]
        curve = {"": plots.Series(lengths, [metrics[f"accuracy_{n}"] for n in lengths])}
        return View(
            tables=[Table(title, ("length", "shots", *MEASURES), lines)],
            figures={"manyshot": partial(plots.lines, curve, title, "tokens", "accuracy")},
        )

    def _prefix(
        self, tokenizer: PreTrainedTokenizerBase, length: int, branches: list[Branch]
    ) -> Prefix:
        """Build a prefix of as many shots as fit. A longer one adds its extra shots in front."""
        room = max(len(branch.prompt) + len(branch.answer) for branch in branches)
        opening, shots = encode(tokenizer, ""), self.pool[self.questions :][:length]
        tokens = [[*b.prompt, *b.answer] for b in (shot.tokens(tokenizer) for shot in shots)]
        fitting = sum(n <= length - room - len(opening) for n in accumulate(map(len, tokens)))
        if not 0 < fitting < len(shots):
            advice = "Give more --data, or a shorter length" if fitting else "Give a longer one"
            raise TamError(f"{fitting} of {len(shots)} shots fit in --lengths {length}. {advice}.")
        text = [token for shot in reversed(tokens[:fitting]) for token in shot]
        return Prefix(text=[*opening, *text], shots=fitting, branches=branches)

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        """Pair by question. Plain `accuracy` is the accuracy after the longest prefix."""
        by_length = {
            f"{measure}_{row['id']}": {x["question"]: (x[measure], 1.0) for x in row["answers"]}
            for row in rows
            for measure in MEASURES
        }
        return {"accuracy": by_length[f"accuracy_{rows[-1]['id']}"], **by_length}

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        names = ["accuracy", *(f"accuracy_{n}" for n in settings.get("lengths") or ())]
        return dict.fromkeys(names, 1 / 50)

    @classmethod
    def metric(cls, name: str) -> Metric:
        if not (match := AT_LENGTH.fullmatch(name)):
            return super().metric(name)
        pooled = cls.declared["accuracy"]
        return pooled._replace(words=f"{pooled.words} at {int(match[1]):,} tokens")

    @classmethod
    def reported(cls, metrics: Mapping[str, float]) -> list[str]:
        return list(filter(AT_LENGTH.fullmatch, metrics))


def _ask(model: PreTrainedModel, held_out: list[Shot], prefix: Prefix) -> Row:
    scores = score_branches(model, prefix["text"], prefix["branches"]).answers
    answers = [
        {**shot._asdict(), "accuracy": float(answer.exact), "loss": answer.loss}
        for shot, answer in zip(held_out, scores, strict=True)
    ]
    return {"shots": prefix["shots"], "answers": answers}
