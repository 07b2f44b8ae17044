"""SCROLLS (Shaham et al. 2022) on its validation split, since its test labels are withheld.

The metrics are the published ones. SCROLLS prescribes no prompt for a decoder-only model, so the
cue after the input and the answer lengths are this project's.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import PERCENT, Metric, Scores, View
from eval.core import statistics
from eval.core.journal import Journal, Row
from eval.scoring.choices import encode_questions
from eval.tasks.longcontext import archives, metrics, options, predictions
from eval.tasks.longcontext.fitting import Example
from eval.tasks.longcontext.settings import ScrollsSettings
from eval.tasks.longcontext.suite import Decoding, Job, Suite
from eval.tasks.longcontext.summaries import Averages
from tam.support.errors import TamError
from tam.support.files import field

REPOSITORY = "tau/scrolls"
ANSWER = "Answer to the question at the top:"


class Task(NamedTuple):
    metric: Callable[[str, str], float] | None  # None: ROUGE
    has_query: bool
    cue: str
    max_new_tokens: int


TASKS = {
    "gov_report": Task(None, False, "Summary of the report:", 512),
    "summ_screen_fd": Task(None, False, "Summary of the episode:", 256),
    "qmsum": Task(None, True, "Answer to the query at the top:", 256),
    "qasper": Task(
        metrics.token_f1, True, 'Answer to the question at the top, or "Unanswerable":', 128
    ),
    "narrative_qa": Task(metrics.token_f1, True, ANSWER, 64),
    "quality": Task(metrics.exact_match, True, "The text of the right option is:", 64),
    "contract_nli": Task(
        metrics.exact_match,
        True,
        "The statement at the top is (Entailment, Contradiction or Not mentioned):",
        8,
    ),
}


class Scrolls(ScrollsSettings, Suite):
    task = "scrolls"
    repository = REPOSITORY
    topic = "Long context"
    declared = {"overall": Metric("overall SCROLLS score", "higher", bounds=PERCENT)}
    headline = tuple(declared)
    names = TASKS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ids: dict[str, list[str]] = {}  # by task, of the examples that have been read

    def locate(self, task: str) -> Path | None:
        path = Path(str(self.data))
        names = [f"{task}/validation.jsonl", f"{task}.jsonl", f"{task}.zip"]
        if path.is_dir():
            beside = path / "validation.jsonl"
            return beside if path.name == task and beside.is_file() else archives.find(path, names)
        named = any(path.resolve().match(name) for name in names)
        return path if named or (self.tasks == [task] and path.stem not in TASKS) else None

    def read(self, task: str, path: Path | None) -> list[Example]:
        records = archives.records(path, REPOSITORY, f"{task}.zip", f"{task}/validation.jsonl")
        examples: dict[str, Example] = {}
        for place, record in records:  # to the end: an example's other references may come late
            if record.get("output", "") is None:
                raise TamError(f"{place}: 'output' is withheld. Use the validation split.")
            name, text, output = (
                field(record, key, str, place) for key in ("id", "input", "output")
            )
            if name in examples:
                examples[name].answers.append(output)
            elif self.limit is None or len(examples) < self.limit:
                cue = f"\n\n{TASKS[task].cue}"
                context = text.removeprefix(query := _query(task, text, place)).lstrip()
                examples[name] = Example(text + cue, query, cue, [output], None, context, query)
                if (task, self.quality) == ("quality", "likelihood"):
                    examples[name] = options.unlisted(examples[name], f"\n\n{ANSWER}", place)
        self.ids[task] = list(examples)
        return list(examples.values())

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        scores = super().score(model, tokenizer, journal)
        for task in self.examples if self.needs_model else ():
            rows = [row for row in scores.samples if row["task"] == task]
            by_id = {name: row["pred"] for name, row in zip(self.ids[task], rows, strict=True)}
            text = json.dumps(by_id, indent=1, ensure_ascii=False) + "\n"
            scores.files[f"{self.task}_predictions/{task}.json"] = text
            if task == "quality":
                scores.details["quality_options"] = options.places(self.examples[task], rows)
        return scores

    def present(self, scores: Scores) -> View:
        tables = super().present(scores).tables or []
        counts = scores.details.get("quality_options")
        return View(tables=[*tables, options.table(counts)] if counts else tables)

    def answers(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        task: str,
        batch: list[Job],
    ) -> list[str]:
        if (task, self.quality) != ("quality", "likelihood"):
            return super().answers(model, tokenizer, task, batch)
        chosen = []
        for job in batch:
            texts = options.options_of(job.example)
            lead, space = ("", "") if self.is_chat(tokenizer) else (":", " ")
            (after_cue,) = encode_questions(tokenizer, [lead], [space + x for x in texts], False)
            fitted = [list(option[: job.max_new_tokens]) for option in after_cue.choices]
            chosen.append(texts[options.likeliest(model, job.tokens, fitted)])
        return chosen

    def saved(self, folder: str) -> dict[str, list[Row]]:
        """Read saved predictions. For official files, answers come from `data` or the hub."""

        def locate(task: str) -> Path | None:
            own, official = (predictions.locate(folder, task, x) for x in (".jsonl", ".json"))
            return (official or own) if self.data else (own or official)

        return {task: self._saved(task, path) for task, path in self._files(folder, locate).items()}

    def _saved(self, task: str, path: Path) -> list[Row]:
        if path.suffix == ".jsonl":
            return predictions.read(path, self.limit, partial(self.classes, task))
        if (data := self.locate(task) if self.data else None) is None and self.data:
            raise TamError(
                f"--data {self.data} has no file for {task}, whose answers {path} needs."
            )
        if not (examples := self.read(task, data)):
            raise TamError(f"{data or task} holds no records.")
        texts = predictions.read_by_id(path, self.ids[task], whole=self.limit is None)
        return [
            {"pred": text, "answers": example.answers, "all_classes": None}
            for text, example in zip(texts, examples, strict=True)
        ]

    def decoding(self, task: str) -> Decoding:
        return Decoding(TASKS[task].max_new_tokens, True, TASKS[task].metric is not None)

    def kept_head(self, budget: int, closing: int) -> int:
        return budget - closing  # the start of the input, as in the published baselines

    def grade(self, task: str, row: Row) -> Row:
        metric = TASKS[task].metric
        if metric is None:
            return {k: 100 * v for k, v in metrics.best_rouges(row["pred"], row["answers"]).items()}
        return {"score": 100 * max(metric(row["pred"], gold) for gold in row["answers"])}

    def answer(self, task: str, generated: str) -> str:
        return generated if TASKS[task].metric is None else generated.strip().split("\n")[0]

    def task_metrics(self, task: str, rows: list[Row]) -> dict[str, float]:
        if TASKS[task].metric is not None:
            return statistics.mean(task, [row["score"] for row in rows])
        rouges = np.array([[row[kind] for kind in metrics.ROUGE_TYPES] for row in rows])
        scores = statistics.bootstrap(
            task, rouges, self.seed, statistic=lambda x: np.cbrt(x.mean(0).prod())
        )
        by_type = zip(metrics.ROUGE_TYPES, rouges.mean(0), strict=True)
        kept = {name: scores[name] for name in (task, f"{task}_stderr") if name in scores}
        return kept | {f"{task}_{kind}": value for kind, value in by_type}

    @staticmethod
    def averages() -> Averages:
        return {"overall": TASKS}


def _query(task: str, text: str, place: str) -> str:
    """Return the part of the input that must not be cut: the query, and QuALITY's options."""
    if not TASKS[task].has_query:
        return ""
    query, blank_line, _ = text.partition("\n\n")
    if not blank_line:
        raise TamError(f"{place}: 'input' must open with the query and then a blank line.")
    last_option = re.search(r"\(D\).*", text) if task == "quality" else None
    return text[: last_option.end()] if last_option else query
