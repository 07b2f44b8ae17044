"""The format of `experiments.json`, the list of a grid's runs that `report` reads."""

from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from tam.support.files import read_versioned, write_json

FORMAT_VERSION = 1
SUMMARY = "experiments.json"
UNTOUCHED, CONTROL = "untouched", "control"  # the names of the baselines


class RunSummary(TypedDict):
    experiment: str
    seed: int | None  # None: nothing was trained
    folder: str  # relative to the summary
    flags: dict[str, Any]
    status: Literal["finished", "pending", "failed"]
    error: str | None
    metrics: dict[str, dict[str, float]]  # by the label of each finished task


class TrialSummary(TypedDict):
    flags: dict[str, Any]  # the candidate's
    objective: float  # on held-out text
    chosen: bool


Tuning = dict[str, dict[str, TrialSummary]]  # by experiment, then by candidate


def chosen_of(trials: dict[str, TrialSummary]) -> str:
    """Return the name of the candidate that an experiment's trials chose."""
    return next(name for name, trial in trials.items() if trial["chosen"])


class Summary(TypedDict):
    title: str
    description: str
    caveat: str
    contrasts: dict[str, list[str]]
    command: str
    runs: list[RunSummary]
    tuning: NotRequired[Tuning]


def write_summary(folder: Path, summary: Summary) -> None:
    write_json(folder / SUMMARY, {"format_version": FORMAT_VERSION, **summary})


def read_summary(folder: Path) -> Summary:
    return cast(Summary, read_versioned(folder / SUMMARY, FORMAT_VERSION))
