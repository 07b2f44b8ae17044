"""What an evaluator is: a dataclass of settings that turns a model into a `Result`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from matplotlib.figure import Figure
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from eval.core.journal import Journal, Row
from eval.core.settings import TaskSettings
from tam.hosts.rotary import forgetting_lengths
from tam.support.errors import TamError
from tam.support.modes import evaluating

# By measure, by independent unit (a question, a window, an occupation): its value and its weight.
Pairs = Mapping[str, Mapping[str, tuple[float, float]]]
SPREADS = ("_stderr", "_low", "_high")  # endings of the metrics that describe another one
SHARE, PERCENT, POSITIVE = (0, 1), (0, 100), (0, math.inf)  # a metric's bounds


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""


class Metric(NamedTuple):
    """What a number in `Scores.metrics` means."""

    words: str
    better: Literal["higher", "lower", "nearer zero"] | None = None
    logarithm: str | None = None  # the metric to average in its place; differences are then ratios
    bounds: tuple[float, float] = (-math.inf, math.inf)  # which its interval stays within


@dataclass(kw_only=True)
class Scores:
    """What an evaluator computed.

    Attributes:
        metrics: Flat, with NAME_stderr beside NAME where there is one.
        n: Examples scored.
        data: A digest of the examples that does not depend on the model. Runs are only compared if
            theirs are equal.
        resolved: The values of settings that were left to a default.
        details: More for the result file, such as what was skipped and why.
        samples: One row per example.
        files: By file name, text for another program to read, such as predictions.
        files_only: Nothing was scored, so write `files` and no result.
    """

    metrics: dict[str, float]
    n: int
    data: str
    resolved: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    samples: list[Row] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    files_only: bool = False


@dataclass(kw_only=True)
class View:
    """How scores are shown to a person. Nothing has been printed, drawn or written yet.

    Attributes:
        tables: To print. None: the metrics.
        figures: By file stem, functions that draw.
        records: The rows of the task's CSV file, if it has one.
        csv_name: That file's name, if not TASK.csv.
        csv_comments: Its opening `#` lines.
        summary: A few plain sentences, printed last.
    """

    tables: list[Table] | None = None
    figures: dict[str, Callable[[], Figure]] = field(default_factory=dict)
    records: list[Row] = field(default_factory=list)
    csv_name: str | None = None
    csv_comments: list[str] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Result(View, Scores):
    """What `Evaluator.run` returns: the scores with their view."""


class Evaluator(TaskSettings):
    """A task. Its settings are dataclass fields, `score` computes, and `present` shows."""

    task: ClassVar[str]
    topic: ClassVar[str] = "Other"  # the report's section
    declared: ClassVar[Mapping[str, Metric]] = {}
    headline: ClassVar[tuple[str, ...]]  # the few metrics that sum it up

    @property
    def needs_model(self) -> bool:
        return True

    def prepare(self, config: PreTrainedConfig | None) -> None:
        """Read the data, and refuse what can be refused from the model's config alone."""

    def check_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Refuse what can be refused from the tokenizer, which is there before the weights."""

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Scores:
        raise NotImplementedError

    def present(self, scores: Scores) -> View:
        """From the scores and the settings alone."""
        return View()

    @classmethod
    def metric(cls, name: str) -> Metric:
        """A metric that is not declared has no better direction."""
        return cls.declared.get(name, Metric(name.replace("_", " ")))

    @classmethod
    def reported(cls, metrics: Mapping[str, float]) -> list[str]:
        """Those of a run's metrics that a report shows."""
        return [name for name in cls.headline if name in metrics]

    @classmethod
    def listed(cls, metrics: Iterable[str]) -> list[str]:
        """Those that deserve a line or a curve of their own."""
        return [name for name in metrics if not name.endswith(SPREADS)]

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        """What a paired test between two runs compares."""
        return {}

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        """By metric, what guessing scores under a result's resolved settings."""
        return {}

    def run(
        self,
        model: PreTrainedModel | None,
        tokenizer: PreTrainedTokenizerBase | None,
        journal: Journal | None = None,
    ) -> Result:
        """Evaluate. The model's mode, weights and gradients and the RNG are left as they were."""
        self.prepare(None if model is None else model.config)
        journal = journal or Journal()
        if model is None:
            scores = self.score(None, None, journal)
        else:
            devices = [model.device] if model.device.type == "cuda" else []
            with (
                torch.random.fork_rng(devices),
                torch.inference_mode(False),
                evaluating(model),
                forgetting_lengths(model),
            ):
                scores = self.score(model, tokenizer, journal)
        scores.metrics = {name: _number(name, value) for name, value in scores.metrics.items()}
        if isinstance(scores, Result):  # `score` may also do both steps
            return scores
        return Result(**vars(scores), **vars(self.present(scores)))


def _number(name: str, value: float) -> float:
    if not torch.as_tensor(value, dtype=torch.float64).isfinite():
        raise TamError(f"{name} came out as {value}, which is no score. Try --dtype float32.")
    return value if isinstance(value, int) else float(value)


def unit_means(rows: list[Row], unit: str, value: str) -> dict[str, tuple[float, float]]:
    """For `pairs`: the mean `value` of the rows of each `unit`, all with equal weight."""
    groups: dict[str, list[float]] = {}
    for row in rows:
        if row.get(value) is not None:
            groups.setdefault(str(row[unit]), []).append(row[value])
    return {name: (sum(values) / len(values), 1.0) for name, values in groups.items()}
