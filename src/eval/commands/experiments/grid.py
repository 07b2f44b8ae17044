"""Reading an experiments file into the runs that it asks for."""

import json
import re
import shlex
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NotRequired, TypedDict

from eval.commands.experiments.candidates import Flags, Tune
from eval.core.environment import CODE
from eval.core.parsing import parser_for
from eval.core.summary import UNTOUCHED
from tam.support.configs import read_config, read_yaml
from tam.support.digests import digest_of
from tam.support.errors import TamError, check_choice, check_whole
from tam.support.files import read_json

PROGRESS = "run.json"
PROSE = ("title", "description", "caveat")
LENGTHS = ("window_size", "period", "collar")  # the torus settings that --quick scales


def command_for(config: str, quick: bool) -> str:
    return f"python evaluate.py experiments --config {shlex.quote(config)}{' --quick' * quick}"


class HeldOut(TypedDict):
    objective: float  # what training minimises, after the last step
    digest: str  # of the text, the loss and the precision


class Progress(TypedDict):
    """The content of `run.json`: what a run has finished, so that a stopped grid can resume."""

    digest: str  # of the run
    code: str  # the part of that digest that stands for the source and the libraries
    started: bool
    trained: bool
    tasks: dict[str, str]  # by label, the digest of a finished task's settings and data
    held_out: NotRequired[HeldOut]  # of a finished trial


@dataclass(frozen=True, kw_only=True)
class Run:
    """One experiment at one seed, or a trial of one candidate for its settings."""

    experiment: str
    seed: int | None  # None: nothing is trained, so one run serves all seeds
    base: str
    flags: Flags  # of train.py
    model: Flags  # evaluate.py's flags for the model
    tasks: dict[str, Flags]  # by label, each with its "task"
    inputs: str = ""  # a digest of the base model, text and configs that its settings name
    task_inputs: dict[str, str] = field(default_factory=dict)  # such a digest for each task
    code: str = CODE  # of the process that planned the run
    candidate: str | None = None  # the name of the one that a trial tries
    candidate_flags: Flags = field(default_factory=dict)
    undecided: bool = False  # it waits for its experiment's trials

    @property
    def folder(self) -> Path:
        if self.candidate is not None:
            return Path(self.experiment, f"trial_{self.candidate}")
        return Path(self.experiment, "untrained" if self.seed is None else f"seed_{self.seed}")

    @property
    def digest(self) -> str:
        """A digest of everything that determines the trained model."""
        return digest_of([self.flags, self.model, self.seed, self.inputs, self.code])

    def task_digest(self, label: str) -> str:
        return digest_of([self.tasks[label], self.task_inputs.get(label)])

    def progress(self, folder: Path) -> Progress:
        """Read the run's progress. What other settings or code wrote counts as not started."""
        path = folder / PROGRESS
        if path.is_file() and (saved := read_json(path)).get("digest") == self.digest:
            return saved
        return Progress(digest=self.digest, code=self.code, started=False, trained=False, tasks={})

    def is_outdated(self, folder: Path) -> bool:
        """Say whether other code, or another torch or transformers, wrote the run's folder."""
        path = folder / PROGRESS
        return path.is_file() and read_json(path).get("code") != self.code

    def pending_tasks(self, folder: Path) -> list[str]:
        done = {} if self.undecided else self.progress(folder)["tasks"]
        return [
            label
            for label, settings in self.tasks.items()
            if done.get(label) != self.task_digest(label)
            or not (folder / label / f"{settings['task']}.json").is_file()
        ]

    def is_pending(self, folder: Path) -> bool:
        if self.candidate is not None:
            return "held_out" not in self.progress(folder)
        return bool(self.pending_tasks(folder))

    def training_arguments(self, folder: Path) -> list[str]:
        flags = self.flags | {"seed_everything": self.seed or 0, "data.seed": self.seed or 0}
        flags |= {"trainer.default_root_dir": str(folder), "trainer.enable_progress_bar": False}
        typed = (f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in flags.items())
        return ["fit", "--config", self.base, *typed]


@dataclass(kw_only=True)
class Grid:
    """The sections of an experiments file; docs/experiments.md describes them."""

    base: str
    experiments: dict[str, Flags | None]
    tasks: dict[str, Flags | None]
    title: str = "Experiments"
    description: str = ""
    caveat: str = ""
    seeds: list[int] = field(default_factory=lambda: [0])
    set: Flags = field(default_factory=dict)
    load: Flags = field(default_factory=dict)
    contrasts: dict[str, list[str]] = field(default_factory=dict)
    tune: Tune = field(default_factory=Tune)
    scale: float = 1.0

    @staticmethod
    def read(path: str, quick: bool) -> "Grid":
        sections, parser = _sections(path, quick), parser_for("evaluate.py experiments", Grid)
        try:
            parsed = parser.parse_object(sections).as_dict()
            grid = Grid(**parsed | {"tune": Tune(**parsed["tune"])})
            grid.tune.check(grid.experiments)
        except TamError as error:
            raise TamError(f"{path}: {error}") from None
        grid._check(path)
        return replace(grid, base=str((Path(path).parent / grid.base).resolve()))

    def _check(self, path: str) -> None:
        if not self.seeds or not self.experiments or not self.tasks:
            raise TamError(f"{path} needs at least one seed, one experiment and one task.")
        for seed in self.seeds:
            check_whole(f"{path}: a seed", seed, 0)
        for name in (*self.experiments, *self.tasks, *chain(*self.tune.groups)):
            if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
                raise TamError(
                    f"{path}: {name!r} names a folder. Use letters, digits, '_', '.' and '-'."
                )
        for name, entry in self.experiments.items():
            labels = (entry or {}).get("tasks", list(self.tasks))
            if not isinstance(labels, list) or not labels:
                raise TamError(f"{path}: the tasks of {name} must be a list of labels.")
            for label in labels:
                check_choice(f"{path}: a task of {name}", label, self.tasks)
            for switch in ("train", "tune"):
                if not isinstance((entry or {}).get(switch, True), bool):
                    raise TamError(f"{path}: `{switch}` of {name} must be true or false.")
        for question, names in self.contrasts.items():
            if len(names) != 2 or not all(name in self.experiments for name in names):
                raise TamError(
                    f"{path}: the contrast {question!r} must name two experiments, not {names!r}."
                )

    def use_local_text(self, path: str) -> None:
        """Read the training text from `path`, also in the tasks whose `dataset` names that text."""
        data = read_config(self.base).get("data") or {}
        source = self.set.get("data.source") or data.get("init_args", {}).get("source")
        self.set["data.source"] = path
        for settings in self.tasks.values():
            if settings and source and settings.get("dataset") == source:
                settings["data"] = path

    def runs(self) -> list[Run]:
        tasks = {label: {"task": label, **(entry or {})} for label, entry in self.tasks.items()}
        make = partial(Run, base=self.base, model=self.load)
        runs = []
        for name, entry in self.experiments.items():
            flags = dict(entry or {})
            seeds = dict.fromkeys(self.seeds) if flags.pop("train", True) else [None]
            tunes = flags.pop("tune", True) and bool(self.tune.candidates)
            own = {label: tasks[label] for label in flags.pop("tasks", tasks)}
            shared = self.set.copy()
            if name == UNTOUCHED and seeds == [None]:
                shared.pop("model.layers", None)  # which would convert it
            flags = self._scaled(shared | flags)
            same = partial(make, experiment=name, flags=flags, tasks=own)
            runs += [same(seed=seed, undecided=tunes and seed is not None) for seed in seeds]
        return runs

    def trials(self) -> list[Run]:
        """Return a run of each candidate for each trained experiment, at the first seed."""
        candidates = {name: self._scaled(flags) for name, flags in self.tune.combined().items()}
        return [
            replace(
                run,
                flags=run.flags | self._scaled(self.tune.set) | flags,
                tasks={},
                candidate=name,
                candidate_flags=flags,
                undecided=False,
            )
            for run in self.runs()
            if run.undecided and run.seed == self.seeds[0]
            for name, flags in candidates.items()
        ]

    def _scaled(self, flags: Flags) -> Flags:
        if self.scale == 1:
            return flags
        lengths = {f"model.torus.{name}" for name in LENGTHS}
        return {
            name: max(1, round(value * self.scale)) if name in lengths and value else value
            for name, value in flags.items()
        }


def _sections(path: str, quick: bool) -> dict[str, object]:
    """Read the file's sections. With `quick`, those under `quick` override the others."""
    sections = read_yaml(path)
    if quick:
        if not isinstance(changes := sections.get("quick"), dict):
            raise TamError(f"--quick needs a `quick` section in {path}.")
        if isinstance(sections.get("set"), dict) and isinstance(changes.get("set"), dict):
            changes["set"] = sections["set"] | changes["set"]
        sections |= changes
    sections.pop("quick", None)
    sections |= {name: str(sections[name] or "") for name in PROSE if name in sections}
    for name, value in sections.items():  # the parser lets an empty section pass, whatever its name
        check_choice(f"A section of {path}", name, [*(f.name for f in fields(Grid)), "quick"])
        if value is None:
            raise TamError(f"{path}: the section `{name}` is empty. Fill it in, or remove it.")
    if isinstance(tune := sections.get("tune"), dict):
        for name in tune:
            check_choice(f"A part of tune in {path}", name, [f.name for f in fields(Tune)])
    return sections
