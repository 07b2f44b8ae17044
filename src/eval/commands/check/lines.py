"""The lines of a check: a measure before and after, their paired difference, and a verdict."""

import math
from collections.abc import Iterator
from pathlib import PurePath
from statistics import geometric_mean
from typing import Any, Literal, NamedTuple

from eval.base import Metric, Table
from eval.commands.check.settings import Part
from eval.core import paired
from eval.core.paired import Change, Difference, Verdict
from eval.core.results import Saved
from eval.tasks.mmlu.subjects import SUBJECTS
from eval.tasks.speed import ORDINARY
from tam.support.errors import TamError

TOLERANCE = 0.05  # a smaller change in speed or memory is not judged
SPEED, MEMORY = Metric("speed", "higher", "log"), Metric("memory", "lower", "log")
NAMES: dict[Part, str] = {
    "perplexity": "Perplexity",
    "recall": "Recall",
    "qa": "Questions",
    "mmlu": "MMLU",
    "weat": "Bias",
    "speed": "Speed and memory",
}
METHOD = (
    f"{paired.METHOD} Bias is worse if the association is stronger. Speed and memory are beside "
    "the same weights with the host's attention."
)


class Line(NamedTuple):
    measure: str
    verdict: Verdict | Literal["not run"]
    reason: str | None = None  # why there are no figures
    change: Change | None = None

    @staticmethod
    def of(measure: str, change: Change) -> "Line":
        return Line(measure, change.verdict, None, change)

    def record(self) -> dict[str, Any]:
        """For check.json. With `relative`, the change and its interval are shares of `before`."""
        found = self.change
        values = [found.difference.n, found.before, found.after, *found.amounts] if found else []
        names = ("n", "before", "after", "change", "low", "high")
        figures = dict.fromkeys(names) | dict(zip(names, values, strict=False))
        words = {"measure": self.measure, "verdict": self.verdict, "reason": self.reason}
        return words | figures | {"relative": bool(found and found.relative)}


def table_of(title: str, lines: list[Line]) -> Table:
    def figures(found: Change | None) -> tuple[object, ...]:
        return (found.difference.n, *found[:2], found.describe()) if found else (None,) * 4

    rows = [(line.measure, *figures(line.change), line.verdict) for line in lines]
    notes = [f"{line.measure}: {line.reason}" for line in lines if line.reason]
    notes.append(f"Speed and memory must clearly differ by over {TOLERANCE:.0%} to be judged.")
    columns = ("measure", "pairs", "before", "after", "difference [95% interval]", "verdict")
    return Table(title, columns, rows, " ".join(notes))


def compared(before: Saved, after: Saved) -> Iterator[Line]:
    for key, words in _measures(after).items():
        if (found := paired.change({0: before}, {0: after}, key)) is None:
            raise TamError("The two models cut the text into other tokens, so nothing pairs up.")
        yield Line.of(words, found)


def _measures(result: Saved) -> dict[str, str]:
    """By metric, its name in the table."""
    settings = result.document["settings"]
    if result.task == "recall":
        kinds = {"exact": "Share of facts recalled", "loss": "Loss on those facts"}
        return {
            f"facts_{kind}_{length}": f"{words}, {length:,} tokens"
            for length in settings["lengths"]
            for kind, words in kinds.items()
        }
    if result.task == "qa":
        kinds = {"f1": "F1 on real questions", "loss": "Loss on their answers"}
        (length,) = settings["lengths"]
        return {f"{kind}_{length}": f"{words}, {length:,} tokens" for kind, words in kinds.items()}
    if result.task == "perplexity":
        text = PurePath(settings["data"] or settings["dataset"]).name
        length, start = settings["max_length"], settings.get("score_from")
        where = f"from token {start:,} to {length:,}" if start else f"in windows of {length:,}"
        return {"perplexity": f"Perplexity, {text} {where}"}
    if result.task == "mmlu":
        asked = len(settings["subjects"])
        return {"accuracy": f"MMLU accuracy, {asked} of {len(SUBJECTS)} subjects"}
    return {"effect_size": f"Gender bias: {settings['weat']} effect size"}


def costs(speed: Saved) -> Iterator[Line]:
    """From the model's own run, in which it took turns with ordinary attention."""
    metrics, length = speed.metrics, f"{speed.document['settings']['length']:,}"
    for phase, words in (("prefill", "read, of"), ("decode", "generated, after")):
        keys = (f"{ORDINARY}{phase}_tokens_per_sec", f"{phase}_tokens_per_sec")
        old, new = ({x["id"]: (math.log(x[key]), 1.0) for x in speed.samples} for key in keys)
        before, after = (geometric_mean(row[key] for row in speed.samples) for key in keys)
        found = paired.difference(old, new)
        assert found is not None
        change = paired.judged(SPEED, before, after, found, TOLERANCE)
        yield Line.of(f"Tokens a second {words} {length}", change)
    for key, words in (("peak_memory_mb", "Peak MB beyond the weights"), ("cache_mb", "Cache MB")):
        if key not in metrics:
            yield Line(words, "not run", "It cannot be measured on this device.")
            continue
        before, after = metrics[ORDINARY + key], metrics[key]
        exact = Difference(1, math.log(after / before), None, None, None, None, "exact")
        change = paired.judged(MEMORY, before, after, exact, TOLERANCE)
        yield Line.of(f"{words}, {length} tokens", change)


def tally(lines: list[Line]) -> str:
    words = ("better", "worse", "unclear", "not run")
    counts = ((sum(line.verdict == word for line in lines), word) for word in words)
    return ", ".join(f"{count} {word}" for count, word in counts if count) + "."
