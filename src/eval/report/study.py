"""Finished runs, grouped as a report shows them."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eval.experiments.grid import FORMAT_VERSION, SUMMARY
from eval.results import Saved, read_results
from tam.errors import TamError
from tam.files import check_format, read_json

UNTOUCHED, CONTROL = "untouched", "control"
LINE = {"depth": 1, "lambda_distance": 0, "wrap": False}  # no torus, with or without a window
ORDINARY = LINE | {"window_size": None}

Seeds = dict[int | None, Saved]


def first_of(seeds: Seeds) -> Saved:
    return next(iter(seeds.values()))


@dataclass
class Study:
    title: str
    description: str = ""
    caveat: str = ""
    contrasts: dict[str, list[str]] = field(default_factory=dict)
    command: str | None = None
    untrained: set[str] = field(default_factory=set)
    results: dict[str, dict[str, Seeds]] = field(default_factory=dict)  # by task label, experiment
    unfinished: list[str] = field(default_factory=list)

    def add(self, label: str, experiment: str, seed: int | None, saved: Saved) -> None:
        self.results.setdefault(label, {}).setdefault(experiment, {})[seed] = saved

    @property
    def experiments(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._documents()))

    @property
    def devices(self) -> list[str]:
        return sorted({document["environment"]["device_name"] for _, document in self._documents()})

    def layers_of(self, experiment: str) -> dict[str, dict[str, Any]]:
        model = next(doc["model"] for name, doc in self._documents() if name == experiment)
        return model["layers"] if model else {}

    def is_toroidal(self, experiment: str) -> bool:
        return not all(LINE.items() <= x.items() for x in self.layers_of(experiment).values())

    def baseline_of(self, experiment: str, present: Container[str]) -> str | None:
        """The run that had as much training, if it is present."""
        order = (UNTOUCHED, CONTROL) if experiment in self.untrained else (CONTROL, UNTOUCHED)
        return next((name for name in order if name in present), None)

    def _documents(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for by_experiment in self.results.values():
            for experiment, seeds in by_experiment.items():
                yield from ((experiment, saved.document) for saved in seeds.values())


def read_studies(root: Path) -> list[Study]:
    """The grids in or just under a folder; or else its result folders, one for each model."""
    summaries = [*root.glob(SUMMARY), *sorted(root.glob(f"*/{SUMMARY}"))]
    studies = [_grid(path) for path in summaries] or [_loose(root)]
    if not any(study.results for study in studies):
        raise TamError(
            f"{root} holds no finished result. Give the --out of experiments, or results."
        )
    return studies


def _grid(path: Path) -> Study:
    summary = read_json(path)
    check_format(path, summary.get("format_version"), FORMAT_VERSION)
    about = ("title", "description", "caveat", "contrasts", "command")
    study = Study(**{key: summary[key] for key in about})
    for run in summary["runs"]:
        if run["seed"] is None:
            study.untrained.add(run["experiment"])
        if run["status"] != "finished":
            study.unfinished.append(
                f"{study.title}, {run['folder']}: {run['error'] or run['status']}"
            )
        for label in run["metrics"]:
            for saved in read_results(path.parent / run["folder"] / label).values():
                study.add(label, run["experiment"], run["seed"], saved)
    return study


def _loose(root: Path) -> Study:
    study = Study(root.resolve().name)
    for folder in (root, *sorted(path for path in root.glob("*") if path.is_dir())):
        for task, saved in read_results(folder).items():
            name, role = folder.resolve().name, _role(saved)
            name = role if role and role not in study.results.get(task, {}) else name
            study.add(task, name, None, saved)
    return study


def _role(saved: Saved) -> str | None:
    model = saved.document["model"]
    if not model or any(model.get(change) for change in ("quantize", "surgery", "self_extend")):
        return None
    if model["type"] == "base":
        return UNTOUCHED
    ordinary = all(ORDINARY.items() <= layer.items() for layer in model["layers"].values())
    return CONTROL if ordinary and model.get("host") else None
