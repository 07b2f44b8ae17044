"""`run.json`: what is finished of one run, so that a grid goes on where it stopped."""

from pathlib import Path
from typing import TypedDict

from eval.commands.experiments.grid import Run
from tam.support.files import read_json, write_json

FILE = "run.json"


class Progress(TypedDict):
    digest: str  # of the run
    started: bool
    trained: bool
    tasks: dict[str, str]  # by label, the digest of a finished task's settings and data


def read_progress(run: Run, folder: Path) -> Progress:
    """A folder left by other settings counts for nothing."""
    path = folder / FILE
    if path.is_file() and (saved := read_json(path)).get("digest") == run.digest:
        return saved
    return Progress(digest=run.digest, started=False, trained=False, tasks={})


def write_progress(progress: Progress, folder: Path) -> None:
    write_json(folder / FILE, progress)


def pending_tasks(run: Run, folder: Path) -> list[str]:
    done = read_progress(run, folder)["tasks"]
    return [
        label
        for label, settings in run.tasks.items()
        if done.get(label) != run.task_digest(label)
        or not (folder / label / f"{settings['task']}.json").is_file()
    ]
