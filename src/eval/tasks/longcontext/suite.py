"""What LongBench and SCROLLS share: fitting prompts, generating, and scoring saved predictions."""

import json
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from os.path import expanduser
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Metric, Pairs, Result, Table
from eval.core.journal import Journal, Row, digest_of
from eval.scoring.generation import end_tokens, generate
from eval.scoring.prompts import encode, encode_prompt
from eval.scoring.reading import by_length
from eval.tasks.longcontext.metrics import ROUGE_TYPES
from tam.models.lengths import check_positions, length_limit
from tam.support.errors import TamError
from tam.support.files import field, read_jsonl


class Example(NamedTuple):
    """A prompt may lose tokens from its middle, but none of its `opening` or `closing`."""

    prompt: str
    opening: str
    closing: str
    answers: list[str]
    classes: list[str] | None = None


class Job(NamedTuple):
    """An example as the model gets it, with all else that its row depends on."""

    example: Example
    tokens: list[int]
    cut: int
    max_new_tokens: int
    min_new_tokens: int
    stop: list[int]


class Decoding(NamedTuple):
    max_new_tokens: int
    chat: bool
    stop_at_newline: bool


@dataclass(kw_only=True)
class Suite(Evaluator):
    """A suite of generation tasks.

    Args:
        tasks: Which tasks. None: all, or all that `data` or `predictions` holds.
        data: A local file, folder or zip archive in the published format. None: the hub.
        predictions: Score this folder's TASK.jsonl files (pred, answers), with no model.
        max_length: Most tokens of prompt plus answer. None: what the model can read.
        max_new_tokens: Most tokens of an answer. None: the protocol's length for each task.
        chat_template: Wrap prompts in the chat template. None: if the tokenizer has one.
        batch_size: Prompts generated for at once.
        limit: Score only the first so many examples of each task.
    """

    tasks: list[str] | None = None
    data: str | None = None
    predictions: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    chat_template: bool | None = None
    batch_size: int = 4

    names: ClassVar[Collection[str]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("max_length", "max_new_tokens", "batch_size")
        for name in self.tasks or ():
            if name not in self.names:
                close = "".join(
                    f"Did you mean {c}? " for c in get_close_matches(name, self.names, 1)
                )
                raise TamError(
                    f"--tasks: no task {name!r}. {close}Choose from {', '.join(self.names)}."
                )
        self.data, self.predictions = (p and expanduser(p) for p in (self.data, self.predictions))
        for option, path in (("--data", self.data), ("--predictions", self.predictions)):
            if path is not None and not Path(path).exists():
                raise TamError(f"{option} {path} does not exist.")

    # What a suite defines

    def locate(self, task: str) -> Path | None:
        """The task's file under `data`."""
        raise NotImplementedError

    def read(self, task: str, path: Path | None) -> list[Example]:
        """The task's first `limit` examples, from that file or else from the hub."""
        raise NotImplementedError

    def decoding(self, task: str) -> Decoding:
        raise NotImplementedError

    def kept_head(self, budget: int, closing: int) -> int:
        """How many of an overlong prompt's `budget` tokens come from its start."""
        raise NotImplementedError

    def classes(self, task: str, record: dict[str, Any], place: str) -> list[str] | None:
        """The class names of a classification task's record."""
        return None

    def answer(self, task: str, generated: str) -> str:
        """The part of the generated text that is the prediction."""
        return generated

    def grade(self, task: str, row: Row) -> Row:
        """The scores of one prediction."""
        raise NotImplementedError

    def task_metrics(self, task: str, rows: list[Row]) -> dict[str, float]:
        raise NotImplementedError

    def averages(self) -> Mapping[str, Collection[str]]:
        """Each summary score, and the tasks or earlier summaries that it is the mean of."""
        raise NotImplementedError

    # What they share

    @property
    def needs_model(self) -> bool:
        return self.predictions is None

    @classmethod
    def metric(cls, name: str) -> Metric:
        """A run on only some tasks is reported by their own scores."""
        return Metric(f"score on {name}", "higher") if name in cls.names else super().metric(name)

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        pairs: dict[str, dict[str, tuple[float, float]]] = {}
        for row in rows:
            for name in row.keys() & {"score", *ROUGE_TYPES}:
                measure = row["task"] if name == "score" else f"{row['task']}_{name}"
                pairs.setdefault(measure, {})[row["id"]] = (row[name], 1.0)
        return dict(sorted(pairs.items()))

    def _files(self, root: str, locate: Callable[[str], Path | None]) -> dict[str, Path]:
        found = {task: path for task in self.tasks or self.names if (path := locate(task))}
        if missing := [task for task in self.tasks or () if task not in found]:
            raise TamError(f"{root} has no file for {', '.join(missing)}.")
        if not found:
            raise TamError(f"{root} has no file named after a task: {', '.join(self.names)}.")
        return found

    @cached_property
    def examples(self) -> dict[str, list[Example]]:
        files: Mapping[str, Path | None] = dict.fromkeys(self.tasks or self.names)
        if self.data is not None:
            files = self._files(self.data, self.locate)
        examples = {task: self.read(task, path) for task, path in files.items()}
        if empty := [str(files[task] or task) for task in examples if not examples[task]]:
            raise TamError(f"{', '.join(empty)} holds no records.")
        return examples

    def prepare(self, config: PreTrainedConfig | None) -> None:
        if config is not None and self.max_length is not None:
            check_positions(config, self.max_length, "--max_length")
        if self.needs_model:
            _ = self.examples

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        if self.predictions is not None:
            return self._result(self._saved_predictions(self.predictions), {})
        limit = length_limit(model, self.max_length)
        chat = bool(tokenizer.chat_template) if self.chat_template is None else self.chat_template
        fitters = {task: self._fitter(task, tokenizer, limit, chat) for task in self.examples}
        rows = {}
        for task, examples in self.examples.items():
            new_tokens, _, stop_at_newline = self._decoding(task)
            stop = end_tokens(model, tokenizer)
            if stop_at_newline:
                stop.add(encode(tokenizer, "\n", special=False)[-1])
            decoding = (new_tokens, int(stop_at_newline), sorted(stop))
            jobs = (Job._make((x, *fitters[task](x), *decoding)) for x in examples)
            rows[task] = journal.rows(
                {f"{task}/{index}": job for index, job in enumerate(jobs)},
                partial(self._predict, model, tokenizer, task),
                by_length(model, self.batch_size, lambda job: len(job.tokens)),
                label=task,
            )
        result = self._result(rows, {"max_length": limit, "chat_template": chat})
        result.details["prompts_digest"] = digest_of(sorted(self.examples.items()))
        for task, task_rows in rows.items():
            saved = ({k: row[k] for k in ("pred", "answers", "all_classes")} for row in task_rows)
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in saved)
            result.files[f"{self.task}_predictions/{task}.jsonl"] = lines
        return result

    def _decoding(self, task: str) -> Decoding:
        decoding = self.decoding(task)
        return decoding._replace(max_new_tokens=self.max_new_tokens or decoding.max_new_tokens)

    def _fitter(
        self, task: str, tokenizer: PreTrainedTokenizerBase, limit: int | None, chat: bool
    ) -> Callable[[Example], tuple[list[int], int]]:
        """The function from an example to its tokens and the number cut. All are checked now."""
        new_tokens, may_chat, _ = self._decoding(task)
        tokens = partial(encode_prompt, tokenizer, chat=chat and may_chat)
        if limit is None:
            return lambda example: (tokens(example.prompt), 0)
        budget = limit - new_tokens

        def split(example: Example) -> int | None:
            """Tokens to keep from the start, or None if a cut would reach the question."""
            opening, closing = (
                len(tokens(x)) if x else 0 for x in (example.opening, example.closing)
            )
            head = self.kept_head(budget, closing)
            return head if max(1, opening) <= head <= budget - closing else None

        for index, example in enumerate(self.examples[task]):
            if split(example) is None and len(tokens(example.prompt)) > budget:
                raise TamError(
                    f"{task}, example {index + 1}: its question would be cut off. A length of "
                    f"{limit}, less {new_tokens} for the answer, leaves {max(0, budget)} tokens "
                    "for the prompt. Raise --max_length, or leave the task out with --tasks."
                )

        def fit(example: Example) -> tuple[list[int], int]:
            ids, head = tokens(example.prompt), split(example)
            if (excess := len(ids) - budget) <= 0 or head is None:
                return ids, 0
            return ids[:head] + ids[head + excess :], excess

        return fit

    def _predict(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        task: str,
        batch: list[Job],
    ) -> list[Row]:
        first, prompts = batch[0], [job.tokens for job in batch]
        outputs = generate(
            model, prompts, first.max_new_tokens, first.stop, min_new_tokens=first.min_new_tokens
        )
        rows = []
        for (example, prompt, cut, *_), output in zip(batch, outputs, strict=True):
            row = {
                "pred": self.answer(task, tokenizer.decode(output, skip_special_tokens=True)),
                "answers": example.answers,
                "all_classes": example.classes,
                "prompt_tokens": len(prompt),
                "cut_tokens": cut,
            }
            rows.append({"task": task, **row, **self.grade(task, row)})
        return rows

    def _saved_predictions(self, folder: str) -> dict[str, list[Row]]:
        def locate(task: str) -> Path | None:
            path = Path(folder, f"{task}.jsonl")
            return path if path.is_file() else None

        rows: dict[str, list[Row]] = {}
        for task, path in self._files(folder, locate).items():
            for index, (place, record) in enumerate(list(read_jsonl(path))[: self.limit]):
                row = {
                    "pred": field(record, "pred", str, place),
                    "answers": strings(record, "answers", place),
                    "all_classes": self.classes(task, record, place),
                }
                graded = {"id": f"{task}/{index}", "task": task, **row, **self.grade(task, row)}
                rows.setdefault(task, []).append(graded)
            if task not in rows:
                raise TamError(f"{path} holds no predictions.")
        return rows

    def _result(self, rows: dict[str, list[Row]], resolved: dict[str, Any]) -> Result:
        metrics: dict[str, float] = {}
        facts = {task: _facts(task_rows) for task, task_rows in rows.items()}
        for task, task_rows in rows.items():
            metrics |= self.task_metrics(task, task_rows)
        summaries = _summaries(metrics, self.averages())
        lines = [
            (
                task,
                len(rows[task]),
                _score(metrics, task),
                metrics.get(f"{task}_stderr"),
                *facts[task].values(),
            )
            for task in rows
        ]
        columns = ("task", "n", "score", "stderr", "prompts cut", "% of tokens cut", "unscorable")
        note = "A category or overall score is given only when all of its tasks were scored."
        tables = [Table(self.task, columns, lines, note)]
        if averages := [(n, _score(summaries, n)) for n in self.averages() if n in summaries]:
            tables.append(Table("Averages", ("category", "score"), averages))
        if cut := sum(fact["prompts_cut"] or 0 for fact in facts.values()):
            warnings.warn(
                f"{cut} prompts were cut to fit {resolved['max_length']} tokens.", stacklevel=2
            )
        samples = [row for task_rows in rows.values() for row in task_rows]
        return Result(
            metrics=metrics | summaries if self.needs_model else {t: metrics[t] for t in rows},
            n=len(samples),
            # Saved predictions hold no prompts, and must pair with the run that made them.
            data=digest_of(sorted((row["id"], row["answers"]) for row in samples)),
            resolved={"tasks": list(rows), **resolved},
            details={"tasks": facts, "averages": summaries},
            samples=samples,
            tables=tables,
        )


def strings(record: dict[str, Any], name: str, place: str) -> list[str]:
    values = field(record, name, list, place)
    if not values or not all(isinstance(value, str | int) for value in values):
        raise TamError(
            f"{place}: {name!r} must be a list of one or more strings, not {values!r:.60}."
        )
    return [str(value) for value in values]


def _score(metrics: dict[str, float], name: str) -> str:
    return f"{metrics[name]:.2f}"


def _facts(rows: list[Row]) -> dict[str, Any]:
    facts: dict[str, Any] = {"prompts_cut": None, "percent_of_tokens_cut": None}
    if "cut_tokens" in rows[0]:
        cut, kept = (sum(row[name] for row in rows) for name in ("cut_tokens", "prompt_tokens"))
        facts["prompts_cut"] = sum(row["cut_tokens"] > 0 for row in rows)
        facts["percent_of_tokens_cut"] = 100 * cut / (cut + kept)
    return facts | {"unscorable": sum(row.get("unscorable", False) for row in rows)}


def _summaries(
    metrics: dict[str, float], averages: Mapping[str, Collection[str]]
) -> dict[str, float]:
    known = dict(metrics)
    for name, parts in averages.items():
        if all(part in known for part in parts):
            known[name] = sum(known[part] for part in parts) / len(parts)
            if all(f"{part}_stderr" in known for part in parts):
                variance = sum(known[f"{part}_stderr"] ** 2 for part in parts)
                known[f"{name}_stderr"] = variance**0.5 / len(parts)
    return {name: value for name, value in known.items() if name not in metrics}
