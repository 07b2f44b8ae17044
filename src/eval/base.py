"""What an evaluator is: a dataclass of settings that turns a model into a `Result`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from eval.journal import Journal, Row
from tam.errors import TamError, check_whole
from tam.modes import evaluating

# By measure, by independent unit (a question, a window, an occupation): its value and its weight.
Pairs = Mapping[str, Mapping[str, tuple[float, float]]]


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""


@dataclass(kw_only=True)
class Result:
    """What an evaluator computed. Nothing has been printed, drawn or written yet.

    Attributes:
        metrics: Flat, with NAME_stderr beside NAME where there is one.
        n: Examples scored.
        data: A digest of the examples that does not depend on the model. Runs are only compared if
            theirs are equal.
        resolved: The values of settings that were left to a default.
        details: More for the result file, such as what was skipped and why.
        samples: One row per example.
        tables: To print. None: the metrics.
        figures: By file stem, functions that draw a matplotlib figure.
        files: By file name, text to write.
        records: The rows of the task's CSV file, if it has one.
        csv_name: That file's name, if not TASK.csv.
        csv_comments: Its opening `#` lines.
        files_only: Nothing was scored, so write `files` and no result.
    """

    metrics: dict[str, float]
    n: int
    data: str
    resolved: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    samples: list[Row] = field(default_factory=list)
    tables: list[Table] | None = None
    figures: dict[str, Callable[[], Any]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    records: list[Row] = field(default_factory=list)
    csv_name: str | None = None
    csv_comments: list[str] = field(default_factory=list)
    files_only: bool = False


@dataclass(kw_only=True)
class Evaluator:
    """An evaluator.

    Args:
        limit: Score only the first so many examples.
        seed: Seed of everything random.
    """

    limit: int | None = None
    seed: int = 0

    task: ClassVar[str]
    headline: ClassVar[tuple[str, ...]]  # the metrics that a report shows

    def __post_init__(self) -> None:
        self.check_counts("limit")
        check_whole("--seed", self.seed, 0)

    def check_counts(self, *names: str, minimum: int = 1) -> None:
        for name in names:
            if getattr(self, name) is not None:
                check_whole(f"--{name}", getattr(self, name), minimum)

    @property
    def needs_model(self) -> bool:
        return True

    def prepare(self, config: Any) -> None:
        """Read the data, and refuse what can be refused from the model's config alone."""

    def score(self, model: Any, tokenizer: Any, journal: Journal) -> Result:
        raise NotImplementedError

    @staticmethod
    def pairs(rows: list[Row]) -> Pairs:
        """What a paired test between two runs compares."""
        return {}

    @staticmethod
    def chance(settings: Mapping[str, Any]) -> dict[str, float]:
        """By metric, what guessing scores under a result's resolved settings."""
        return {}

    def run(self, model: Any, tokenizer: Any, journal: Journal | None = None) -> Result:
        """Evaluate. The model's mode, weights and gradients and the RNG are left as they were."""
        self.prepare(None if model is None else model.config)
        journal = journal or Journal()
        if model is None:
            result = self.score(None, None, journal)
        else:
            devices = [model.device] if model.device.type == "cuda" else []
            with torch.random.fork_rng(devices), torch.inference_mode(False), evaluating(model):
                result = self.score(model, tokenizer, journal)
        result.metrics = {name: _number(name, value) for name, value in result.metrics.items()}
        return result


def _number(name: str, value: Any) -> float:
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
