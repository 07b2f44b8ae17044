"""LongBench v1 (Bai et al. 2024), by its published protocol."""

import urllib.request
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from huggingface_hub import cached_assets_path

from eval.base import PERCENT, Metric
from eval.core import statistics
from eval.core.journal import Row
from eval.tasks.longcontext import archives, metrics
from eval.tasks.longcontext.archives import Records, strings
from eval.tasks.longcontext.fitting import Example
from eval.tasks.longcontext.settings import LongBenchSettings
from eval.tasks.longcontext.suite import Decoding, Suite
from eval.tasks.longcontext.summaries import Averages
from tam.support.errors import TamError, first_line
from tam.support.files import field, read_json, write_text
from tam.support.text import decode

REPOSITORY = "zai-org/LongBench"
COMMIT = "2e00731f8d0bff23dc4325161044d0ed8af94c1e"
CONFIG_URL = f"https://raw.githubusercontent.com/THUDM/LongBench/{COMMIT}/LongBench/config"

Value = TypeVar("Value")


class Task(NamedTuple):
    category: str
    languages: tuple[str, ...]
    metric: Callable[..., float]


EN, ZH, BOTH = ("en",), ("zh",), ("en", "zh")
TASKS = {
    "narrativeqa": Task("single_doc_qa", EN, metrics.token_f1),
    "qasper": Task("single_doc_qa", EN, metrics.token_f1),
    "multifieldqa_en": Task("single_doc_qa", EN, metrics.token_f1),
    "multifieldqa_zh": Task("single_doc_qa", ZH, metrics.chinese_f1),
    "hotpotqa": Task("multi_doc_qa", EN, metrics.token_f1),
    "2wikimqa": Task("multi_doc_qa", EN, metrics.token_f1),
    "musique": Task("multi_doc_qa", EN, metrics.token_f1),
    "dureader": Task("multi_doc_qa", ZH, metrics.chinese_rouge_l),
    "gov_report": Task("summarization", EN, metrics.rouge_l),
    "qmsum": Task("summarization", EN, metrics.rouge_l),
    "multi_news": Task("summarization", EN, metrics.rouge_l),
    "vcsum": Task("summarization", ZH, metrics.chinese_rouge_l),
    "trec": Task("few_shot", EN, metrics.classification),
    "triviaqa": Task("few_shot", EN, metrics.token_f1),
    "samsum": Task("few_shot", EN, metrics.rouge_l),
    "lsht": Task("few_shot", ZH, metrics.classification),
    "passage_count": Task("synthetic", EN, metrics.number_match),
    "passage_retrieval_en": Task("synthetic", EN, metrics.number_match),
    "passage_retrieval_zh": Task("synthetic", ZH, metrics.number_match),
    "lcc": Task("code", BOTH, metrics.edit_similarity),
    "repobench-p": Task("code", BOTH, metrics.edit_similarity),
}
# Their `input` is a whole passage or file, which the protocol cuts like any other text. What must
# survive is its last lines.
CLOSING_LINES = {"triviaqa": 3, "samsum": 1, "lsht": 1, "repobench-p": 1}


class LongBench(LongBenchSettings, Suite):
    task = "longbench"
    repository = REPOSITORY
    topic = "Long context"
    declared = {
        "overall_en": Metric("overall LongBench score in English", "higher", bounds=PERCENT),
        "overall_zh": Metric("overall LongBench score in Chinese", "higher", bounds=PERCENT),
    }
    headline = tuple(declared)
    names = TASKS

    def locate(self, task: str) -> Path | None:
        path = Path(str(self.data))
        if path.is_dir():
            return archives.find(path, [f"{task}.jsonl", "data.zip"])
        named = path.suffix == ".zip" or path.stem == task
        return path if named or (self.tasks == [task] and path.stem not in TASKS) else None

    def read(self, task: str, path: Path | None) -> list[Example]:
        records_wanted = list(islice(records_of(task, path), self.limit))
        template = self._protocol("dataset2prompt.json", task, str)
        before, found, after = template.partition("{context}")
        if not found:
            raise TamError(f"The template of {task} in dataset2prompt.json has no {{context}}.")
        examples = []
        for place, record in records_wanted:
            context, question = (field(record, name, str, place) for name in ("context", "input"))
            closing = after.replace("{input}", question)
            prompt = before.replace("{input}", question) + context + closing
            if task in CLOSING_LINES:
                closing = "\n".join(closing.rstrip().split("\n")[-CLOSING_LINES[task] :])
            answers, classes = strings(record, "answers", place), self.classes(task, record, place)
            examples.append(Example(prompt, "", closing, answers, classes, context, question))
        return examples

    def classes(self, task: str, record: Row, place: str) -> list[str] | None:
        classifies = TASKS[task].metric is metrics.classification
        return strings(record, "all_classes", place) if classifies else None

    def decoding(self, task: str) -> Decoding:
        chat = TASKS[task].category not in ("few_shot", "code")
        return Decoding(self._protocol("dataset2maxlen.json", task, int), chat, task == "samsum")

    def kept_head(self, budget: int, closing: int) -> int:
        return budget // 2

    def grade(self, task: str, row: Row) -> Row:
        prediction, metric = row["pred"], TASKS[task].metric
        if TASKS[task].category == "few_shot":
            prediction = prediction.lstrip("\n").split("\n")[0]
        if metric is metrics.classification:
            metric = partial(metric, classes=row["all_classes"])
        best, unscorable = 0.0, False
        for gold in row["answers"]:
            try:
                best = max(best, metric(prediction, gold))
            except metrics.Unscorable:
                unscorable = True
        return {"score": 100 * best, "unscorable": unscorable}

    def task_metrics(self, task: str, rows: list[Row]) -> dict[str, float]:
        return statistics.mean(task, [row["score"] for row in rows])

    @staticmethod
    def averages() -> Averages:
        averages: dict[str, list[str]] = {}
        for language in BOTH:
            categories: dict[str, list[str]] = {}
            for name, task in TASKS.items():
                if language in task.languages:
                    categories.setdefault(f"{task.category}_{language}", []).append(name)
            averages |= categories | {f"overall_{language}": list(categories)}
        return averages

    def _protocol(self, name: str, task: str, kind: type[Value]) -> Value:
        """Read a task's entry in a LongBench config file, beside the data or downloaded once."""
        places = (
            [Path(self.data).resolve(), *Path(self.data).resolve().parents][:3] if self.data else []
        )
        candidates = (place / folder / name for place in places for folder in ("", "config"))
        path = next((c for c in candidates if c.is_file()), None) or _downloaded(name)
        content = read_json(path)
        return field(content if isinstance(content, dict) else {}, task, kind, str(path))


def records_of(task: str, path: Path | None) -> Records:
    return archives.records(path, REPOSITORY, "data.zip", f"data/{task}.jsonl")


def _downloaded(name: str) -> Path:
    path = cached_assets_path("tam", "LongBench", COMMIT) / name
    if not path.is_file():
        try:
            with urllib.request.urlopen(f"{CONFIG_URL}/{name}", timeout=30) as response:
                write_text(path, decode(response.read(), name))
        except OSError as error:
            raise TamError(
                f"Cannot download {CONFIG_URL}/{name} ({first_line(error)}). Put that file in "
                "the folder that you pass as --data."
            ) from error
    return path
