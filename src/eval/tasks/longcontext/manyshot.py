"""Many-shot classification: a real task that a base model can do, and that more shots help."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Pairs, Result, Table
from eval.core import statistics
from eval.core.journal import Journal, Row, digest_of
from eval.output import plots
from eval.output.tables import with_error
from eval.scoring.branches import Branch, score_branches
from eval.scoring.prompts import encode
from eval.tasks.longcontext.longbench import LongBench, records_of
from tam.hosts.context import trained_length
from tam.models.lengths import check_positions, length_limit
from tam.support.errors import TamError, check_whole
from tam.support.files import field

SHOT = re.compile(r"^Question: *(.+?) *\nType: *(.+?) *$", re.MULTILINE)


class Shot(NamedTuple):
    question: str
    label: str

    def tokens(self, tokenizer: PreTrainedTokenizerBase) -> Branch:
        cue = f"Question: {self.question}\nType:"
        prompt, whole = (encode(tokenizer, x, False) for x in (cue, f"{cue} {self.label}\n"))
        return Branch(prompt, whole[len(prompt) :])


@dataclass(kw_only=True)
class ManyShot(Evaluator):
    """Many-shot classification of questions into TREC's 50 types, from LongBench's records.

    The records' labelled questions are pooled and shuffled. Some are held out, and others fill one
    prefix that every held-out question follows. An answer is right if greedy decoding gives the
    label and ends the line.

    Args:
        data: LongBench's trec.jsonl, its data.zip, or a folder with either. None: the hub.
        lengths: Tokens of shots, question and answer. None: the trained length, and 4 times it if
            the model can read that.
        questions: Held-out questions.
        limit: At most so many of them.
    """

    data: str | None = None
    lengths: list[int] | None = None
    questions: int = 200

    task = "manyshot"
    topic = "Long context"
    declared = {"accuracy": Metric("accuracy of many-shot classification", "higher")}
    headline = tuple(declared)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("questions")
        for length in self.lengths or ():
            check_whole("--lengths", length)

    @cached_property
    def pool(self) -> list[Shot]:
        """Each question once, in an order that depends on the seed alone."""
        path = None
        if self.data is not None:
            path = LongBench(data=str(Path(self.data).expanduser()), tasks=["trec"]).locate("trec")
            if path is None:
                raise TamError(f"--data {self.data} has no trec.jsonl.")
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
    ) -> Result:
        held_out, lengths = self.pool[: self.questions][: self.limit], self._lengths(model)
        branches = [shot.tokens(tokenizer) for shot in held_out]
        room = max(len(branch.prompt) + len(branch.answer) for branch in branches)
        examples = {
            str(length): {**self._prefix(tokenizer, length, room), "branches": branches}
            for length in lengths
        }
        rows = journal.rows(
            examples, lambda batch: [_ask(model, held_out, *batch)], label="Prefixes"
        )

        metrics: dict[str, float] = {}
        lines = []
        for row in rows:
            labels = {score: f"{score}_{row['id']}" for score in ("accuracy", "loss")}
            for score, label in labels.items():
                metrics |= statistics.mean(label, [answer[score] for answer in row["answers"]])
            lines.append(
                (row["id"], row["shots"], *map(partial(with_error, metrics), labels.values()))
            )
        longest = statistics.mean("accuracy", [a["accuracy"] for a in rows[-1]["answers"]])
        curve = {"": plots.Series(lengths, [metrics[f"accuracy_{n}"] for n in lengths])}
        return Result(
            metrics=longest | metrics,
            n=len(held_out) * len(rows),
            data=digest_of([self.pool, self.questions, self.limit, lengths]),
            resolved={"lengths": lengths},
            samples=rows,
            tables=[Table("Many-shot TREC", ("length", "shots", "accuracy", "loss"), lines)],
            figures={
                "manyshot": partial(plots.lines, curve, "Many-shot TREC", "tokens", "accuracy")
            },
        )

    def _prefix(self, tokenizer: PreTrainedTokenizerBase, length: int, room: int) -> Row:
        """As many shots as fit. A longer prefix adds its further shots at the start."""
        opening, shots = encode(tokenizer, ""), self.pool[self.questions :][:length]
        tokens = [[*b.prompt, *b.answer] for b in (shot.tokens(tokenizer) for shot in shots)]
        fitting = sum(n <= length - room - len(opening) for n in accumulate(map(len, tokens)))
        if not 0 < fitting < len(shots):
            advice = "Give more --data, or a shorter length" if fitting else "Give a longer one"
            raise TamError(f"{fitting} of {len(shots)} shots fit in --lengths {length}. {advice}.")
        text = [token for shot in reversed(tokens[:fitting]) for token in shot]
        return {"text": [*opening, *text], "shots": fitting}

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        def units(row: Row, score: str) -> dict[str, tuple[float, float]]:
            return {answer["question"]: (answer[score], 1.0) for answer in row["answers"]}

        by_length = {
            f"{s}_{row['id']}": units(row, s) for row in rows for s in ("accuracy", "loss")
        }
        return {"accuracy": units(rows[-1], "accuracy"), **by_length}

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        return {"accuracy": 1 / 50}


def _ask(model: PreTrainedModel, held_out: list[Shot], example: Row) -> Row:
    scores = score_branches(model, example["text"], example["branches"]).answers
    answers = [
        {**shot._asdict(), "accuracy": float(answer.exact), "loss": answer.loss}
        for shot, answer in zip(held_out, scores, strict=True)
    ]
    return {"shots": example["shots"], "answers": answers}
