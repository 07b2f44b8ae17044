"""What LongBench and SCROLLS share: generating an answer to each prompt, and grading it."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.base import PERCENT, Evaluator, Metric, Pairs, Scores, View
from eval.core.journal import Journal, Row
from eval.scoring.generation import end_tokens, generate
from eval.scoring.prompts import encode, encode_prompt
from eval.scoring.reading import by_length
from eval.tasks.longcontext import predictions, summaries
from eval.tasks.longcontext.fitting import Example, Fitter
from eval.tasks.longcontext.retrieval import Retriever, warn_of_unmatched
from eval.tasks.longcontext.settings import SuiteSettings
from tam.data.hub import local_copy
from tam.models.lengths import check_positions, length_limit
from tam.support.digests import digest_of
from tam.support.errors import TamError
from tam.support.templates import check_template


class Job(NamedTuple):
    """A tokenized example, with every other setting that its result depends on."""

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


class Suite(SuiteSettings, Evaluator):
    names: ClassVar[Collection[str]]
    repository: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.needs_model:
            self.data = self.data or local_copy(self.repository)
        for name in self.tasks or ():
            if name not in self.names:
                close = "".join(
                    f"Did you mean {c}? " for c in get_close_matches(name, self.names, 1)
                )
                raise TamError(
                    f"--tasks: no task {name!r}. {close}Choose from {', '.join(self.names)}."
                )

    # What a suite defines

    def locate(self, task: str) -> Path | None:
        """Find the task's file under `data`."""
        raise NotImplementedError

    def read(self, task: str, path: Path | None) -> list[Example]:
        """Read the task's first `limit` examples from `path`, or from the hub if it is None."""
        raise NotImplementedError

    def decoding(self, task: str) -> Decoding:
        raise NotImplementedError

    def kept_head(self, budget: int, closing: int) -> int:
        """Return how many of an overlong prompt's `budget` tokens come from its start."""
        raise NotImplementedError

    def classes(self, task: str, record: Row, place: str) -> list[str] | None:
        """Return the class names in a record, if the task is classification."""
        return None

    def answer(self, task: str, generated: str) -> str:
        """Extract the prediction from the generated text."""
        return generated

    def grade(self, task: str, row: Row) -> Row:
        """Score one prediction."""
        raise NotImplementedError

    def task_metrics(self, task: str, rows: list[Row]) -> dict[str, float]:
        raise NotImplementedError

    @staticmethod
    def averages() -> summaries.Averages:
        raise NotImplementedError

    def answers(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        task: str,
        batch: list[Job],
    ) -> list[str]:
        first, prompts = batch[0], [job.tokens for job in batch]
        outputs = generate(
            model, prompts, first.max_new_tokens, first.stop, min_new_tokens=first.min_new_tokens
        )
        return [self.answer(task, tokenizer.decode(x, skip_special_tokens=True)) for x in outputs]

    def saved(self, folder: str) -> dict[str, list[Row]]:
        """Read each task's saved predictions from a folder, with their reference answers."""
        files = self._files(folder, partial(predictions.locate, folder))
        return {
            task: predictions.read(path, self.limit, partial(self.classes, task))
            for task, path in files.items()
        }

    # What they share

    @property
    def needs_model(self) -> bool:
        return self.predictions is None

    @classmethod
    def metric(cls, name: str) -> Metric:
        """Describe a metric, including the task scores that a partial run is reported by."""
        if name in cls.names:
            return Metric(f"score on {name}", "higher", bounds=PERCENT)
        return super().metric(name)

    @classmethod
    def reported(cls, metrics: Mapping[str, float]) -> list[str]:
        return super().reported(metrics) or [name for name in metrics if name in cls.names]

    @classmethod
    def pairs(cls, rows: list[Row]) -> Pairs:
        return summaries.pairs(rows, cls.averages())

    def check_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if self.chat_template:
            check_template(tokenizer)

    def is_chat(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return bool(tokenizer.chat_template) if self.chat_template is None else self.chat_template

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
    ) -> Scores:
        if self.predictions is not None:
            return self._score_saved(self.predictions)
        limit = length_limit(model, self.max_length)
        chat = self.is_chat(tokenizer)
        # Every task is checked before any is run.
        fitters = {task: self._fitter(task, tokenizer, limit, chat) for task in self.examples}
        rows = {
            task: journal.rows(
                self._jobs(model, tokenizer, task, fitter),
                partial(self._predict, model, tokenizer, task),
                by_length(model, self.batch_size, lambda job: len(job.tokens)),
                label=task,
            )
            for task, fitter in fitters.items()
        }
        scores = self._summarize(rows)
        if cut := sum(row["cut_tokens"] > 0 for row in scores.samples):
            warnings.warn(f"{cut} prompts were cut to fit {limit} tokens.", stacklevel=2)
        scores.resolved |= {"max_length": limit, "chat_template": chat}
        prompts = {task: [x[:5] for x in own] for task, own in self.examples.items()}
        scores.details["prompts_digest"] = digest_of(sorted(prompts.items()))
        scores.files = predictions.as_files(f"{self.task}_predictions", rows)
        return scores

    def present(self, scores: Scores) -> View:
        return View(tables=summaries.tables(self.task, scores))

    def _summarize(self, rows: dict[str, list[Row]]) -> Scores:
        metrics: dict[str, float] = {}
        for task, own in rows.items():
            metrics |= self.task_metrics(task, own)
        return summaries.summarize(rows, metrics, self.averages())

    def _score_saved(self, folder: str) -> Scores:
        rows = {}
        for task, saved in self.saved(folder).items():
            rows[task] = [
                {"id": f"{task}/{index}", "task": task, **row, **self.grade(task, row)}
                for index, row in enumerate(saved)
            ]
        scores = self._summarize(rows)
        scores.metrics = {task: scores.metrics[task] for task in rows}
        return scores

    def _fitter(
        self, task: str, tokenizer: PreTrainedTokenizerBase, limit: int | None, chat: bool
    ) -> Fitter:
        decoding = self.decoding(task)
        fitter = Fitter(
            partial(encode_prompt, tokenizer, chat=chat and decoding.chat),
            limit,
            self.max_new_tokens or decoding.max_new_tokens,
            self.kept_head,
        )
        fitter.check(task, self.examples[task])
        return fitter

    def _jobs(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, task: str, fitter: Fitter
    ) -> dict[str, Job]:
        stop, min_new_tokens = end_tokens(model, tokenizer), 0
        if self.decoding(task).stop_at_newline:
            stop.add(encode(tokenizer, "\n", special=False)[-1])
            min_new_tokens = 1
        return {
            f"{task}/{index}": Job(
                example, *fitter.fit(example), fitter.new_tokens, min_new_tokens, sorted(stop)
            )
            for index, example in enumerate(self._retrieved(tokenizer, task))
        }

    def _retrieved(self, tokenizer: PreTrainedTokenizerBase, task: str) -> Iterator[Example]:
        def count(text: str) -> int:
            return len(encode(tokenizer, text, special=False))

        unmatched = 0
        for example in self.examples[task]:
            context, query = example.context, example.query.strip()
            if self.retrieval and query and count(context) > self.retrieval:
                retriever = Retriever(context, self.passage_words, count)
                best = retriever.best(query, self.retrieval)
                unmatched += retriever.unmatched
                example = example._replace(prompt=example.prompt.replace(context, best, 1))
            yield example
        warn_of_unmatched(unmatched)

    def _predict(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        task: str,
        batch: list[Job],
    ) -> list[Row]:
        rows, answers = [], self.answers(model, tokenizer, task, batch)
        for (example, prompt, cut, *_), answer in zip(batch, answers, strict=True):
            row = {
                "pred": answer,
                "answers": example.answers,
                "all_classes": example.classes,
                "prompt_tokens": len(prompt),
                "cut_tokens": cut,
            }
            rows.append({"task": task, **row, **self.grade(task, row)})
        return rows
