"""The MMLU evaluator."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torchmetrics.classification import MulticlassAccuracy
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Pairs, Result, Table
from eval.core.journal import Journal, Row, digest_of, rank_and_world
from eval.output.tables import printable, with_error
from eval.scoring.choices import ChoiceScorer, Question, encode_questions
from eval.scoring.prompts import as_chat
from eval.scoring.reading import by_length
from eval.tasks.mmlu.data import LETTERS, Item, local_subjects, read_split
from eval.tasks.mmlu.subjects import CATEGORIES, SUBJECTS
from tam.models.lengths import check_positions, length_limit
from tam.support.errors import TamError

CHANCE = 1 / len(LETTERS)


@dataclass(kw_only=True)
class MMLU(Evaluator):
    """MMLU: four-way multiple choice in 57 subjects. Chance is 0.25.

    Args:
        subjects: Which subjects. None: all, or all that `data` holds.
        num_fewshot: Solved examples before each question.
        data: The original CSV folders, one test CSV, or a copy of cais/mmlu. None: the hub.
        chat_template: Ask through the model's chat template, with the shots as earlier turns.
        max_length: Longer prompts lose tokens from the left. None: what the model can read.
        batch_size: Questions per batch. None: by the device.
        verbose: Print each question, with the answer given and the right one.
        limit: Score only the first so many questions of each subject.
    """

    subjects: list[str] | None = None
    num_fewshot: int = 5
    data: str | None = None
    chat_template: bool = False
    max_length: int | None = None
    batch_size: int | None = None
    verbose: bool = False

    task = "mmlu"
    topic = "MMLU"
    declared = {"accuracy": Metric("accuracy on MMLU", "higher")}
    headline = tuple(declared)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("batch_size")
        self.check_counts("max_length", minimum=8)
        self.check_counts("num_fewshot", minimum=0)

    @cached_property
    def items(self) -> dict[str, tuple[list[Item], list[Item]]]:
        """By subject: the shots, and the questions."""
        data = None if self.data is None else Path(self.data).expanduser()
        if data is not None and not data.exists():
            raise TamError(f"--data {data} does not exist.")
        known = list(SUBJECTS) if data is None else local_subjects(data)
        if not known:
            raise TamError(f"--data {data} has no file named SUBJECT_test.csv.")
        for subject in self.subjects or ():
            if subject not in known:
                close = get_close_matches(subject, known, 3) or known[:3]
                raise TamError(f"--subjects: there is no {subject!r}. Try {', '.join(close)}.")
        items = {}
        for subject in self.subjects or known:
            shots = read_split(data, subject, "dev") if self.num_fewshot else []
            if len(shots) < self.num_fewshot:
                raise TamError(
                    f"--num_fewshot is {self.num_fewshot}, but {subject} has {len(shots)} shots."
                )
            items[subject] = (
                shots[: self.num_fewshot],
                read_split(data, subject, "test")[: self.limit],
            )
        return items

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None and self.max_length is not None:
            check_positions(config, self.max_length, "--max_length")
        _ = self.items

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        limit, rows = length_limit(model, self.max_length), []
        for subject, (shots, items) in self.items.items():
            questions = self._encode(tokenizer, subject, shots, items)
            scorer = ChoiceScorer(model, questions, limit)
            pairs = zip(items, questions, strict=True)
            subject_rows = journal.rows(
                {f"{subject}/{index}": pair for index, pair in enumerate(pairs)},
                partial(_answer, scorer, subject),
                by_length(model, self.batch_size, partial(_cost, scorer), len(scorer.prefix)),
                label=subject,
            )
            if self.verbose and rank_and_world()[0] == 0:
                print(printable("\n".join(map(_shown, items, subject_rows))))
            rows += subject_rows
        return self._result(rows, limit)

    def _encode(
        self, tokenizer: PreTrainedTokenizerBase, subject: str, shots: list[Item], items: list[Item]
    ) -> list[Question]:
        topic = subject.replace("_", " ")
        opening = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
        if not self.chat_template:
            opening += "".join(f"{_asked(shot)} {shot.answer}\n\n" for shot in shots)
            contexts = [opening + _asked(item) for item in items]
            return encode_questions(tokenizer, contexts, [f" {letter}" for letter in LETTERS])
        turns = [("system", opening)]
        for shot in shots:
            turns += [("user", _asked(shot)), ("assistant", shot.answer)]
        chats = ([*turns, ("user", _asked(item))] for item in items)
        contexts = [
            as_chat(tokenizer, [{"role": r, "content": c} for r, c in chat]) for chat in chats
        ]
        return encode_questions(tokenizer, contexts, LETTERS, special=False)

    def _result(self, rows: list[Row], limit: int | None) -> Result:
        groups = {
            subject: [row for row in rows if row["subject"] == subject] for subject in self.items
        }
        for category in CATEGORIES:
            members = [s for s in self.items if s in SUBJECTS and SUBJECTS[s].category == category]
            if members:
                groups[category] = [row for subject in members for row in groups[subject]]
        metrics, lines = _accuracy("accuracy", rows), []
        for name, members_rows in groups.items():
            metrics |= _accuracy(f"accuracy_{name}", members_rows)
            label = name.upper() if name in CATEGORIES else name
            lines.append((label, len(members_rows), with_error(metrics, f"accuracy_{name}")))
        lines.append(("OVERALL", len(rows), with_error(metrics, "accuracy")))

        cut = sum(row["cut_tokens"] > 0 for row in rows)
        notes = [f"{len(self.items)} of {len(SUBJECTS)} subjects."]
        if abs(metrics["accuracy"] - CHANCE) < 2 * (CHANCE * (1 - CHANCE) / len(rows)) ** 0.5:
            notes.append("The overall accuracy is within two standard errors of chance, 0.25.")
        if cut:
            notes.append(f"{cut} prompts lost tokens from the left, to fit {limit}.")
        columns = ("subject", "questions", "accuracy ± standard error")
        return Result(
            metrics=metrics,
            n=len(rows),
            data=digest_of(sorted((row["id"], row["question_digest"]) for row in rows)),
            resolved={"subjects": list(self.items), "max_length": limit},
            details={"prompts_cut": cut},
            samples=rows,
            tables=[Table(f"MMLU, {self.num_fewshot}-shot", columns, lines, " ".join(notes))],
        )

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        return {"accuracy": CHANCE}

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        return {"accuracy": {row["id"]: (float(row["correct"]), 1.0) for row in rows}}


def _asked(item: Item) -> str:
    options = (f"{letter}. {choice}" for letter, choice in zip(LETTERS, item.choices, strict=True))
    return "\n".join([item.question.strip(), *options, "Answer:"])


def _cost(scorer: ChoiceScorer, pair: tuple[Item, Question]) -> int:
    return scorer.cost(pair[1])


def _answer(scorer: ChoiceScorer, subject: str, batch: list[tuple[Item, Question]]) -> list[Row]:
    rows = []
    for (item, question), logprobs in zip(
        batch, scorer.logprobs([q for _, q in batch]), strict=True
    ):
        prediction = LETTERS[logprobs.index(max(logprobs))]
        rows.append(
            {
                "subject": subject,
                "question": item.question.strip(),
                "question_digest": digest_of([_asked(item), item.answer]),
                "answer": item.answer,
                "prediction": prediction,
                "correct": prediction == item.answer,
                "logprobs": logprobs,
                "cut_tokens": scorer.cut(question),
            }
        )
    return rows


def _shown(item: Item, row: Row) -> str:
    mark = "✓" if row["correct"] else "✗"
    return f"[{row['id']}] {_asked(item)} {row['prediction']} (right: {item.answer}) {mark}\n"


def _accuracy(name: str, rows: list[Row]) -> dict[str, float]:
    given, right = (
        torch.tensor([LETTERS.index(row[k]) for row in rows]) for k in ("prediction", "answer")
    )
    # Every rank already holds every row, so there is nothing left to synchronise.
    metric = MulticlassAccuracy(len(LETTERS), average="micro", sync_on_compute=False)
    metric.update(given, right)
    accuracy = round(float(metric.compute()) * len(rows)) / len(rows)  # without float32's rounding
    if len(rows) == 1:
        return {name: accuracy}
    return {name: accuracy, f"{name}_stderr": (accuracy * (1 - accuracy) / (len(rows) - 1)) ** 0.5}
