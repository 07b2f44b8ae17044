"""`evaluate.py experiments`."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eval.base import Table
from eval.commands.experiments import worker
from eval.commands.experiments.grid import FORMAT_VERSION, SUMMARY, Grid, Run, command_for
from eval.core.registry import class_of
from eval.core.results import read_results
from eval.output.csv import to_csv
from eval.output.tables import printable, show
from tam.support.commandline import own_cause
from tam.support.errors import TamError, check_choice, check_whole
from tam.support.files import read_text, write_json, write_text


@dataclass(kw_only=True)
class Experiments:
    """Train and evaluate a grid. Started again, it goes on where it stopped.

    Args:
        config: The experiments file.
        quick: Run its `quick` section instead: the same grid on a small model, in minutes.
        only: Run only these experiments now.
        data: A local copy of the base config's text, for training and for tasks on that data set.
        jobs: Runs at a time. More than one spoils the speed task.
        check: Only check the grid.
        wandb: Also log each finished run to this Weights & Biases project.
        out: Folder for checkpoints and results. None: one under results/, named after the file.
    """

    config: str = "configs/experiments.yaml"
    quick: bool = False
    only: list[str] | None = None
    data: str | None = None
    jobs: int = 1
    check: bool = False
    wandb: str | None = None
    out: str | None = None

    def main(self) -> None:
        check_whole("--jobs", self.jobs)
        if self.wandb is not None and find_spec("wandb") is None:
            raise TamError("--wandb needs the wandb package. Install the extra 'wandb'.")
        grid = Grid.read(self.config, self.quick)
        if self.data is not None:
            grid.use_local_text(self.data)
        for name in self.only or ():
            check_choice("--only", name, grid.experiments)
        out = Path(self.out or f"results/{Path(self.config).stem}{'-quick' * self.quick}")
        runs = grid.runs()
        _check(runs, out)
        chosen = [run for run in runs if run.experiment in (self.only or grid.experiments)]
        waiting = [run for run in chosen if worker.pending(run, out / run.folder)]
        print(
            f"{len(chosen)} runs are valid, and {len(chosen) - len(waiting)} of them finished.",
            flush=True,
        )
        if self.check:
            return

        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                outcomes = list(pool.map(partial(self._launch, out), waiting))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        errors = {run.folder: error for run, error in zip(waiting, outcomes, strict=True) if error}
        entries = [_entry(run, out, errors.get(run.folder)) for run in runs]
        _write(grid, command_for(self.config, self.quick), entries, out)
        if self.wandb is not None:
            done_now = {str(run.folder) for run in waiting if run.folder not in errors}
            _log_to_wandb(
                self.wandb, [entry for entry in entries if entry["folder"] in done_now], out
            )
        show([_table(grid, entries)])
        print(f"\nSaved {out / SUMMARY} and experiments.csv. Next: report {out}")
        if errors:
            raise TamError(
                f"{len(errors)} runs failed: {', '.join(map(str, errors))}. See {worker.LOG} there."
            )

    def _launch(self, out: Path, run: Run) -> str | None:
        """Run in a new process, so that a crash spares the rest. Returns what went wrong."""
        context: Any = multiprocessing.get_context(
            "spawn" if sys.platform != "linux" else "forkserver"
        )
        if sys.platform == "linux":
            context.set_forkserver_preload([worker.__name__])  # import once, not for each run
        threads = max(1, torch.get_num_threads() // self.jobs)
        process = context.Process(target=worker.work, args=(run, out / run.folder, threads))
        print(f"{run.folder}: started", flush=True)
        process.start()
        process.join()
        error = None
        if process.exitcode:
            log = out / run.folder / worker.LOG
            last_line = read_text(log).strip().rpartition("\n")[2] if log.is_file() else ""
            error = (
                last_line if process.exitcode > 0 and last_line else f"exit code {process.exitcode}"
            )
        print(printable(f"{run.folder}: {error or 'finished'}"), flush=True)
        return error


def _check(runs: list[Run], out: Path) -> None:
    """Refuse now whatever can be refused without weights, in any experiment or task."""
    evaluators: dict[str, Any] = {}
    for run in {run.experiment: run for run in runs}.values():
        place = f"experiment {run.experiment}"
        try:
            source = getattr(worker.rehearse(run, out / run.folder).model, "source", None)
            worker.model_options(run)
            for label, settings in run.tasks.items():
                place = f"task {label}"
                evaluators.setdefault(label, worker.evaluator_of(settings)).prepare(
                    source and source.config
                )
        except Exception as error:
            if (cause := own_cause(error)) is None:
                raise
            raise TamError(f"{place}: {cause}") from error


def _entry(run: Run, out: Path, error: str | None) -> dict[str, Any]:
    folder = out / run.folder
    waiting = worker.pending(run, folder)
    return {
        "experiment": run.experiment,
        "seed": run.seed,
        "folder": str(run.folder),
        "flags": run.flags,
        "status": "failed" if error else "pending" if waiting else "finished",
        "error": error,
        "metrics": {
            label: read_results(folder / label)[settings["task"]].metrics
            for label, settings in run.tasks.items()
            if label not in waiting
        },
    }


def _write(grid: Grid, command: str, entries: list[dict[str, Any]], out: Path) -> None:
    about = {name: getattr(grid, name) for name in ("title", "description", "caveat", "contrasts")}
    about["command"] = command
    write_json(out / SUMMARY, {"format_version": FORMAT_VERSION, **about, "runs": entries})
    rows = [
        (entry["experiment"], entry["seed"], label, name, value)
        for entry in entries
        for label, metrics in entry["metrics"].items()
        for name, value in metrics.items()
    ]
    write_text(
        out / "experiments.csv", to_csv(("experiment", "seed", "task", "metric", "value"), rows)
    )


def _table(grid: Grid, entries: list[dict[str, Any]]) -> Table:
    columns = {}
    for label, settings in grid.runs()[0].tasks.items():
        present = {name for entry in entries for name in entry["metrics"].get(label, ())}
        if name := next((n for n in class_of(settings["task"]).headline if n in present), None):
            columns[label] = name
    rows = []
    for experiment in grid.experiments:
        own = [entry["metrics"] for entry in entries if entry["experiment"] == experiment]
        values = (
            [m[label][name] for m in own if name in m.get(label, ())]
            for label, name in columns.items()
        )
        rows.append((experiment, *(float(np.mean(v)) if v else None for v in values)))
    return Table(
        "Means over seeds", ("experiment", *(f"{k}\n{v}" for k, v in columns.items())), rows
    )


def _log_to_wandb(project: str, entries: list[dict[str, Any]], out: Path) -> None:
    import wandb

    for entry in entries:
        settings = entry["flags"] | {"seed": entry["seed"]}
        with wandb.init(
            project=project,
            group=entry["experiment"],
            name=entry["folder"],
            config=settings,
            dir=out,
        ) as run:
            run.log(
                {f"{label}/{k}": v for label, m in entry["metrics"].items() for k, v in m.items()}
            )
