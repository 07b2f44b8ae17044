"""`experiments.json`: what a grid says of its runs. `experiments` writes it, `report` reads it."""

from pathlib import Path
from typing import Any, Literal, TypedDict

from tam.support.files import check_format, read_json, write_json

FORMAT_VERSION = 1
SUMMARY = "experiments.json"


class RunSummary(TypedDict):
    experiment: str
    seed: int | None  # None: nothing was trained
    folder: str  # relative to the summary
    flags: dict[str, Any]
    status: Literal["finished", "pending", "failed"]
    error: str | None
    metrics: dict[str, dict[str, float]]  # by the label of each finished task


class Summary(TypedDict):
    title: str
    description: str
    caveat: str
    contrasts: dict[str, list[str]]
    command: str
    runs: list[RunSummary]


def write_summary(folder: Path, summary: Summary) -> None:
    write_json(folder / SUMMARY, {"format_version": FORMAT_VERSION, **summary})


def read_summary(folder: Path) -> Summary:
    summary = read_json(folder / SUMMARY)
    check_format(folder / SUMMARY, summary.get("format_version"), FORMAT_VERSION)
    return summary
