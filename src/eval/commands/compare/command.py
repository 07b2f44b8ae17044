"""`evaluate.py compare`: compare two or more result folders, task by task."""

from collections.abc import Mapping
from pathlib import Path

from eval.commands.compare import scores
from eval.commands.compare.details import against_cache, curves, moved_heads
from eval.commands.compare.mistakes import mistakes
from eval.commands.compare.scores import Section
from eval.commands.compare.settings import CompareSettings
from eval.core.registry import TASKS
from eval.core.results import Saved, read_results
from eval.output import plots
from eval.output.tables import show
from tam.support.errors import TamError
from tam.support.files import write_json

FORMAT_VERSION = 1
IN_DEPTH = {"mmlu": mistakes, "cma": moved_heads, "qa": against_cache}


class Compare(CompareSettings):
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
        """Read the results that two or more folders share, by task and then by run name."""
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


def compare(task: str, runs: Mapping[str, Saved]) -> Section:
    scores.check_same_examples(task, runs)
    section = scores.side_by_side(task, runs)
    if task in TASKS:
        section.add(scores.paired_tests(task, runs))
    if task in IN_DEPTH:
        section.add(IN_DEPTH[task](runs))
    section.add(curves(task, runs))
    section.tables.append(scores.timings(task, runs))
    return section
