"""`evaluate.py check`."""

import gc
import time
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from eval.commands.check import lines
from eval.commands.check.budget import Budget, Settings, data_of, subjects_of
from eval.commands.check.lines import NAMES, Line
from eval.commands.check.pace import Pace
from eval.commands.check.settings import CheckSettings, Part
from eval.commands.check.sides import Side, sides
from eval.commands.models import ModelOptions
from eval.core.naming import name_of
from eval.core.parsing import evaluator
from eval.core.results import read_results
from eval.output.folder import run_into, run_key
from eval.output.report import formats
from eval.output.report.blocks import Heading
from eval.output.tables import show
from tam.hosts.context import declared_length
from tam.hosts.conversions import conversions
from tam.support.errors import TamError, is_out_of_memory
from tam.support.files import check_format, read_json, write_json, write_text
from tam.support.locks import locked

FORMAT_VERSION = 1
WORSE = 3  # an exit status, as for a training run that ends worse than it began


class Check(CheckSettings):
    def main(self, options: ModelOptions) -> None:
        self.deadline = time.monotonic() + 60 * self.minutes
        name = options.single()
        self.folder = Path(self.out or f"results/{options.folder_name(name)}/check")
        before, after = sides(options, name, self.folder)
        with locked(self.folder / ".check.lock", f"Another check is writing to {self.folder}."):
            self.not_run = {part: why for part in self.tasks if (why := self._lack(part, after))}
            if len(self.not_run) == len(self.tasks):
                raise TamError(f"No task can be run. {' '.join(self.not_run.values())}")
            failed = self._run(after, is_first=True)
            self.not_run |= self._run(before, is_first=False)  # then the model is not to blame
            found = [x for part in NAMES if part in self.tasks for x in self._lines(part, failed)]
            self._conclude(found, declared_length(after.source.config) or 0)
        if all(line.verdict == "not run" for line in found):
            raise TamError("No task could be run.")
        if self.fail_if_worse and any(line.verdict == "worse" for line in found):
            raise SystemExit(WORSE)

    def _lack(self, part: Part, after: Side) -> str | None:
        """Why a task cannot be run, if that shows before any weights are loaded."""
        if part == "speed" and not after.source.conversions:
            return "It has no converted layer, so it has no ordinary twin to take turns with."
        try:
            settings = data_of(part, self)
            if part == "mmlu":
                settings["subjects"] = subjects_of(self)[:1]
            evaluator(part, **settings).prepare(after.source.config)
        except TamError as error:
            return str(error).replace("--data", "--mmlu") if part == "mmlu" else str(error)
        return None

    def _run(self, side: Side, is_first: bool) -> dict[Part, str]:
        """Returns the tasks that failed, and why."""
        failed: dict[Part, str] = {}
        started = time.monotonic()
        with ExitStack() as stack:
            model, description = stack.enter_context(side.options.loaded(side.name, side.source))
            stack.enter_context(warnings.catch_warnings())
            # The host's failure is the point.
            warnings.filterwarnings("ignore", ".*can read safely")
            timed = False
            if is_first:
                timed = self._make_plan(model, description, time.monotonic() - started)
            for part, settings in self.record["plan"].items():
                if part == "speed" and (timed or not is_first):
                    continue
                try:
                    task = evaluator(part, **settings)
                    run_into(side.folder, task, model, side.source.tokenizer, description)
                except Exception as error:
                    if not isinstance(error, TamError) and not is_out_of_memory(error):
                        raise
                    failed[part] = str(error)
                if part == "speed" and part not in failed:
                    self._save(timed=True)
        del model
        gc.collect()
        return failed

    def _make_plan(
        self, model: PreTrainedModel, description: dict[str, Any], loading: float
    ) -> bool:
        """An earlier check's, if this one repeats it. Returns whether that has timed the model."""
        parts = [part for part in self.tasks if part not in self.not_run]
        asked = asdict(self) | {"tasks": parts, "fail_if_worse": None, "out": None}
        key, path = run_key(model, description, asked), self.folder / "check.json"
        earlier: Any = read_json(path) if path.is_file() else {"format_version": FORMAT_VERSION}
        check_format(path, earlier.get("format_version"), FORMAT_VERSION)
        plan: dict[Part, Settings]
        if resumed := earlier.get("key") == key:
            plan = earlier["plan"]
        else:
            collars = [layer.collar or 0 for layer in conversions(model).values() if layer.gear > 1]
            budget = Budget(self, Pace.of(model), model.config, max(collars, default=0))
            plan = budget.plan(parts, self.deadline - time.monotonic() - 2 * loading)
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "key": key}
        self._save(model=description, plan=plan, timed=resumed and earlier["timed"])
        return self.record["timed"] and (self.folder / "after/speed.json").is_file()

    def _save(self, **more: Any) -> None:
        self.record |= more
        write_json(self.folder / "check.json", self.record)

    def _lines(self, part: Part, failed: dict[Part, str]) -> list[Line]:
        if part in self.not_run:
            return [Line(NAMES[part], "not run", self.not_run[part])]
        if part in failed:
            return [Line(NAMES[part], "worse", f"The model failed. {failed[part]}")]
        after = read_results(self.folder / "after")[part]
        if part == "speed":
            return list(lines.costs(after))
        try:
            return list(lines.compared(read_results(self.folder / "before")[part], after))
        except TamError as error:
            return [Line(NAMES[part], "not run", str(error))]

    def _conclude(self, found: list[Line], extended_to: int) -> None:
        table = lines.table_of(name_of(self.record["model"]), found)
        if max(self.record["plan"].get("recall", {}).get("lengths", [extended_to])) < extended_to:
            table.note += f" It reads {extended_to:,} tokens: give more --minutes to test that far."
        title = Heading(1, "What changed from the host?")
        page = formats.html([title, lines.tally(found), table, lines.METHOD])
        write_text(self.folder / "check.html", page)
        self._save(lines=[line._asdict() for line in found])
        show([table])
        print(f"\n{lines.tally(found)} Saved {self.folder / 'check.html'}")
