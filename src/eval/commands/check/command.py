"""`evaluate.py check`: run the same tasks on a model and its base model, and judge each change."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from eval.commands.check import lines, sizes
from eval.commands.check.lines import NAMES
from eval.commands.check.settings import CheckSettings, Part
from eval.commands.check.sides import Side, sides, with_a_window
from eval.commands.models import ModelOptions
from eval.core import paired
from eval.core.naming import name_of
from eval.core.parsing import evaluator
from eval.core.results import read_results
from eval.output.folder import noting_failure, run_into, run_key
from eval.output.report.finding import Against, Comparison, remarks
from eval.output.verdicts import Line, changes
from tam.data.learned import Learned
from tam.hosts.context import declared_length, known_offsets
from tam.support.errors import TamError
from tam.support.files import read_versioned, set_aside, write_json
from tam.support.locks import locked

FORMAT_VERSION = 1
WORSE = 3  # the exit status, as for a training run that ends worse than it began
WINDOWED = "Past its {:,} tokens, the host reads with a sliding window of that length."
OVERRUN = "The model before reads {:,} tokens, so to beat it on longer texts says little."


class Check(CheckSettings):
    def main(self, options: ModelOptions) -> None:
        name = options.single()
        self.folder = Path(self.out or f"results/{options.folder_name(name)}/check")
        before, after = sides(options, name, self.folder)
        with locked(self.folder / ".check.lock", f"Another check is writing to {self.folder}."):
            path = self.folder / "check.json"
            self.earlier = read_versioned(path, FORMAT_VERSION) if path.is_file() else {}
            self.not_run = {part: why for part in self.tasks if (why := self._lack(part, after))}
            if len(self.not_run) == len(self.tasks):
                raise TamError(f"No task can be run. {' '.join(self.not_run.values())}")
            self.leave_out = [x.name for x in (before, after) if Learned.of(x.source.config)]
            self.against, self.is_against_host = before.name, not before.is_given
            failed = self._run(after, is_first=True)
            self.notes = [paired.ONE_SEED] * paired.is_trained(self.record["model"])
            context = declared_length(before.source.config) or known_offsets(before.source.config)
            if 0 < context < sizes.longest_in(self.record["plan"]):
                windowed = with_a_window(before)
                self.notes.append((WINDOWED if windowed else OVERRUN).format(context))
                before = windowed or before
            self.not_run |= self._run(before, is_first=False)  # not the checked model's fault
            found = [x for part in NAMES if part in self.tasks for x in self._lines(part, failed)]
            both = [x for x in self.tasks if x not in ("speed", *self.not_run, *failed)]
            self._conclude(found, both, declared_length(after.source.config) or 0)
        if all(line.verdict == "not run" for line in found):
            raise TamError("No task could be run.")
        if self.fail_if_worse and any(line.verdict == "worse" for line in found):
            raise SystemExit(WORSE)

    def _lack(self, part: Part, after: Side) -> str | None:
        """Return why a task cannot be run, if that is known before any weights are loaded."""
        if part == "speed" and not after.source.conversions:
            return "It has no converted layer, so it has no ordinary twin to take turns with."
        try:
            settings = sizes.data_of(part, self)
            if part == "mmlu":
                settings["subjects"] = sizes.subjects_of(self)[:1]
            evaluator(part, **settings).prepare(after.source.config)
        except TamError as error:
            return str(error).replace("--data", f"--{part}" if part in ("mmlu", "qa") else "--data")
        return None

    def _run(self, side: Side, is_first: bool) -> dict[Part, str]:
        """Run the planned tasks on one model, and return those that failed, with the reasons."""
        failed: dict[Part, str] = {}
        with ExitStack() as stack:
            model, description = stack.enter_context(side.options.loaded(side.name, side.source))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*can read safely")  # the table's note says so
            timed = is_first and self._make_plan(model, description)
            for part, settings in self.record["plan"].items():
                if part == "speed" and (timed or not is_first):
                    continue
                with noting_failure(failed, part):
                    task, tokenizer = evaluator(part, **settings), side.source.tokenizer
                    run_into(side.folder, task, model, tokenizer, description, fresh=self.fresh)
                if part == "speed" and part not in failed:
                    self._save(timed=True)
        del model
        gc.collect()
        return failed

    def _make_plan(self, model: PreTrainedModel, description: dict[str, Any]) -> bool:
        """Plan the tasks, at an earlier check's size if resuming. Say whether speed is done."""
        parts = [part for part in self.tasks if part not in self.not_run]
        asked = asdict(self) | {"tasks": parts, "host": self.against}
        asked |= dict.fromkeys(("fail_if_worse", "out", "fresh"))  # these change no score
        key, pace = run_key(model, description, asked), sizes.Pace.of(model)
        resumed = self.earlier.get("key") == key and not self.fresh
        if not resumed:
            set_aside([self.folder / "check.json", self.folder / "check.html"], self.folder)
        size = self.earlier["size"] if resumed else sizes.choose(self, parts, model, pace)
        plan = sizes.plan_of(sizes.SIZES[size], parts, self, model)
        if "qa" in plan and self.leave_out:  # the same questions for both
            plan["qa"]["leave_out"] = self.leave_out
        print(f"The {size} check: about {pace.minutes(plan):.1f} minutes here.", flush=True)
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "key": key, "size": size}
        self._save(model=description, plan=plan, timed=resumed and self.earlier["timed"])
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
        labels = lines.measures(after)
        try:
            judged = changes(read_results(self.folder / "before")[part], after, labels)
        except TamError as error:
            return [Line(NAMES[part], "not run", str(error))]
        found = [Line.of(labels[key], change) for key, change in judged.items()]
        return found or [Line(NAMES[part], "not run", lines.UNPAIRED)]

    def _conclude(self, found: list[Line], paired_parts: list[Part], extended_to: int) -> None:
        notes = [*self.notes, lines.COSTS_NOTE]
        if max(self.record["plan"].get("recall", {}).get("lengths", [extended_to])) < extended_to:
            notes.append(f"It reads {extended_to:,} tokens: give a larger --size to test that far.")
        baseline = "its host" if self.is_against_host else self.against
        names = {"The host" if self.is_against_host else baseline: "before", "The model": "after"}
        results: Iterator[dict[str, paired.Seeds]] = (
            {name: {0: read_results(self.folder / side)[part]} for name, side in names.items()}
            for part in paired_parts
        )
        comparison = Comparison([Against("the model", baseline, found)], remarks(results), notes)
        title, page = name_of(self.record["model"]), self.folder / "check.html"
        comparison.write(page, f"How does the model differ from {baseline}?", title, [lines.METHOD])
        records = [line.record() for line in found]
        self._save(finding=comparison.finding(), lines=records, notes=self.notes)
        print()
        comparison.show(title)
        print(f"\nSaved {page}")
