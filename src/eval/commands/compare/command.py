"""`evaluate.py compare`: two or more result folders, task by task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from eval.base import Table
from eval.commands.compare.layers import curves, moved_heads
from eval.commands.compare.mistakes import mistakes
from eval.commands.compare.section import Section
from eval.core.paired import difference, pairs_of, same_examples, same_tokens
from eval.core.registry import TASKS, class_of
from eval.core.results import Saved, read_results
from eval.output import plots
from eval.output.tables import SPREADS, cell, show, with_error
from tam.support.errors import TamError
from tam.support.files import write_json

FORMAT_VERSION = 1
IN_DEPTH = {"mmlu": mistakes, "cma": moved_heads}
TIMING = ("wall_seconds", "cpu_seconds", "gpu_seconds", "examples_per_second", "peak_memory_mb")


@dataclass(kw_only=True)
class Compare:
    """Compare result folders: compare DIR DIR… The first is the baseline of the paired tests.

    Args:
        folders: Two or more folders that tasks wrote with --out.
        names: What to call them. None: the folders' names.
        tasks: Which tasks. None: each that two or more of the folders hold.
        out: Folder for compare.json and the charts.
    """

    folders: list[str] = field(default_factory=list)
    names: list[str] | None = None
    tasks: list[str] | None = None
    out: str = "results/compare"

    positional = "folders"

    def main(self) -> None:
        sections = {task: compare(task, runs) for task, runs in self.runs().items()}
        out = Path(self.out)
        for section in sections.values():
            show(section.tables)
            for stem, draw in section.figures.items():
                for suffix in ("png", "pdf"):
                    plots.save_figure(draw(), out / f"{stem}.{suffix}")
        facts = {task: section.facts for task, section in sections.items()}
        write_json(out / "compare.json", {"format_version": FORMAT_VERSION, "tasks": facts})
        print(f"\nSaved compare.json and the charts in {out}")

    def runs(self) -> dict[str, dict[str, Saved]]:
        """By task, by name."""
        if len(self.folders) < 2:
            raise TamError("compare needs two or more result folders: compare DIR DIR.")
        names = self.names or _short_names(self.folders)
        if not len(set(names)) == len(names) == len(self.folders):
            raise TamError(
                f"Give {len(self.folders)} different folders, or as many different --names."
            )
        by_task: dict[str, dict[str, Saved]] = {}
        for name, folder in zip(names, self.folders, strict=True):
            if not (found := read_results(Path(folder))):
                raise TamError(
                    f"{folder} holds no finished result. Give a folder written by --out."
                )
            for task, saved in found.items():
                by_task.setdefault(task, {})[name] = saved
        shared = {task: runs for task, runs in by_task.items() if len(runs) > 1}
        if missing := [task for task in self.tasks or () if task not in shared]:
            raise TamError(f"Fewer than two of the folders hold {', '.join(missing)}.")
        if not shared:
            raise TamError(
                f"No two of the folders hold the same task. They hold: {', '.join(by_task)}."
            )
        return {task: shared[task] for task in self.tasks or shared}


def _short_names(folders: list[str]) -> list[str]:
    paths = [Path(folder).resolve() for folder in folders]
    for depth in range(1, max(len(path.parts) for path in paths)):
        if len(set(names := ["/".join(path.parts[-depth:]) for path in paths])) == len(paths):
            return names
    return [str(path) for path in paths]


def check_same_examples(task: str, runs: Mapping[str, Saved]) -> None:
    (first, reference), *others = runs.items()
    for name, run in others:
        if not same_examples(reference, run):
            changed = _changed_settings(reference, run) or "the same settings, so the data differs"
            raise TamError(
                f"{task}: {first} and {name} were made on different questions or data, and cannot "
                f"be paired ({changed:.300}). Run both with the same --data, --limit and selection."
            )


def _changed_settings(first: Saved, second: Saved) -> str:
    ours, theirs = first.document["settings"], second.document["settings"]
    changed = (key for key in ours if ours[key] != theirs.get(key))
    return "; ".join(f"{key} {ours[key]!s:.60} against {theirs.get(key)!s:.60}" for key in changed)


def compare(task: str, runs: Mapping[str, Saved]) -> Section:
    check_same_examples(task, runs)
    section = _metrics(task, runs)
    if task in TASKS:
        section.add(_paired(task, runs))
    if task in IN_DEPTH:
        section.add(IN_DEPTH[task](runs))
    section.add(curves(task, runs))
    section.tables.append(_timing(task, runs))
    return section


def _timing(task: str, runs: Mapping[str, Saved]) -> Table:
    timings = {name: run.document["timing"] for name, run in runs.items()}
    continued = [name for name, timing in timings.items() if timing["examples_per_second"] is None]
    rows = [
        (name, *(None if name in continued else timing[key] for key in TIMING))
        for name, timing in timings.items()
    ]
    note = f"Not timed as a whole, having reused earlier rows: {', '.join(continued)}."
    return Table(f"{task}: timing", ("run", *TIMING), rows, note if continued else "")


def _metrics(task: str, runs: Mapping[str, Saved]) -> Section:
    first, *others = runs.values()
    by_subject = {f"accuracy_{s}" for s in first.document["settings"].get("subjects", ())}
    names = dict.fromkeys(name for run in runs.values() for name in run.metrics)
    shown = [n for n in names if not n.endswith(SPREADS) and n not in by_subject]
    lines = [(name, *(with_error(run.metrics, name) for run in runs.values())) for name in shown]
    changes = {_changed_settings(first, other) for other in others} - {""}
    note = f"The settings differ: {' | '.join(sorted(changes))}" if changes else ""
    section = Section([Table(task, ("metric", *runs), lines, note)])
    section.facts["metrics"] = {name: run.metrics for name, run in runs.items()}
    for metric in class_of(task).headline if task in TASKS else ():
        if all(metric in run.metrics for run in runs.values()):
            values, errors = (
                {"": [run.metrics.get(metric + part, 0.0) for run in runs.values()]}
                for part in ("", "_stderr")
            )
            title = f"{task}: {metric} ± one standard error"
            section.figures[f"{task}_{metric}"] = partial(
                plots.bars, list(runs), values, title, metric, errors
            )
    return section


def _paired(task: str, runs: Mapping[str, Saved]) -> Section:
    (first, baseline), *others = runs.items()
    lines, facts, notes = [], [], ["Each p-value stands alone: none is corrected for the others."]
    for name, run in others:
        if not same_tokens(baseline, run):
            notes.append(f"{name} has another tokenizer: compare bits_per_byte, not perplexity.")
            continue
        theirs = pairs_of(run)
        for measure, units in pairs_of(baseline).items():
            if (d := difference(units, theirs.get(measure, {}))) is not None:
                interval = None if d.low is None else f"{cell(d.low)} to {cell(d.high)}"
                lines.append(
                    (name, measure, d.n, d.mean, interval, d.p_value, d.effect_size, d.test)
                )
                facts.append({"run": name, "baseline": first, "measure": measure, **d._asdict()})
    if not lines and len(notes) == 1:
        return Section()
    columns = ("run", "measure", "pairs", "difference", "95% interval", "p", "Cohen's d", "test")
    table = Table(f"{task}: paired differences from {first}", columns, lines, " ".join(notes))
    return Section([table], facts={"paired": facts})
