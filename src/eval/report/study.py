"""Finished runs, grouped as a report shows them."""

from dataclasses import dataclass, field
from pathlib import Path

from eval.experiments.grid import FORMAT_VERSION, SUMMARY
from eval.results import Saved, read_results
from tam.errors import TamError
from tam.files import check_format, read_json

UNTOUCHED, CONTROL = "untouched", "control"
ORDINARY = {"depth": 1, "lambda_distance": 0, "wrap": False, "window_size": None}

Seeds = dict[int | None, Saved]


@dataclass
class Study:
    title: str
    description: str = ""
    contrasts: dict[str, list[str]] = field(default_factory=dict)
    results: dict[str, dict[str, Seeds]] = field(default_factory=dict)  # by task label, experiment
    unfinished: list[str] = field(default_factory=list)

    def add(self, label: str, experiment: str, seed: int | None, saved: Saved) -> None:
        self.results.setdefault(label, {}).setdefault(experiment, {})[seed] = saved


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
    study = Study(summary["title"], summary["description"], summary["contrasts"])
    for run in summary["runs"]:
        if run["status"] != "finished":
            study.unfinished.append(f"{run['folder']}: {run['error'] or run['status']}")
        for label in run["metrics"]:
            for saved in read_results(path.parent / run["folder"] / label).values():
                study.add(label, run["experiment"], run["seed"], saved)
    return study


def _loose(root: Path) -> Study:
    study = Study(root.resolve().name)
    for folder in (root, *sorted(path for path in root.glob("*") if path.is_dir())):
        for task, saved in read_results(folder).items():
            name, role = folder.resolve().name, _role(saved)
            study.add(
                task,
                role if role and role not in study.results.get(task, {}) else name,
                None,
                saved,
            )
    return study


def _role(saved: Saved) -> str | None:
    model = saved.document["model"]
    if not model or any(model.get(change) for change in ("quantize", "surgery", "self_extend")):
        return None
    if model["type"] == "base":
        return UNTOUCHED
    ordinary = all(ORDINARY.items() <= layer.items() for layer in model["layers"].values())
    return CONTROL if ordinary and model.get("host") else None
