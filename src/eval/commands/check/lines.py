"""The lines of a check: a measure before and after, their paired difference, and a verdict."""

import math
from collections.abc import Callable, Iterator
from pathlib import PurePath
from statistics import geometric_mean
from typing import Literal, NamedTuple

from eval.base import Table
from eval.commands.check.settings import Part
from eval.core.paired import Difference, difference, pairs_of, same_examples, same_tokens
from eval.core.registry import class_of
from eval.core.results import Saved
from eval.output.tables import cell
from eval.tasks.mmlu.subjects import SUBJECTS
from eval.tasks.speed import ORDINARY
from tam.support.errors import TamError

Verdict = Literal["better", "worse", "unclear", "not run"]

TOLERANCE = 0.05  # a smaller change in speed or memory is not judged
ROUNDING = 1e-4  # nor is one of this size in a score
NAMES: dict[Part, str] = {
    "perplexity": "Perplexity",
    "recall": "Recall",
    "mmlu": "MMLU",
    "weat": "Bias",
    "speed": "Speed and memory",
}
METHOD = (
    "Both models get the same examples, and brackets hold the 95% interval of the paired "
    "difference. A line is better or worse only if that excludes zero; right-or-wrong scores must "
    "also pass McNemar's test. Unclear means that this sample cannot tell, not that nothing "
    "changed. Nothing is corrected for the number of lines. Bias is worse if the association is "
    "stronger. Speed and memory are beside the same weights with the host's attention."
)


class Line(NamedTuple):
    """With `relative`, the change and its interval are shares of `before`."""

    measure: str
    verdict: Verdict
    reason: str | None = None  # why there are no figures
    n: int | None = None
    before: float | None = None
    after: float | None = None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    relative: bool = False


def table_of(title: str, lines: list[Line]) -> Table:
    def change(line: Line) -> str | None:
        spec = "+.1%" if line.relative else "+.3f"
        interval = "" if line.low is None else f" [{line.low:{spec}}, {line.high:{spec}}]"
        return None if line.change is None else f"{line.change:{spec}}{interval}"

    rows = [(x.measure, x.n, x.before, x.after, change(x), x.verdict) for x in lines]
    notes = [f"{line.measure}: {line.reason}" for line in lines if line.reason]
    notes.append(f"Speed and memory must clearly differ by over {TOLERANCE:.0%} to be judged.")
    columns = ("measure", "pairs", "before", "after", "difference [95% interval]", "verdict")
    return Table(title, columns, rows, " ".join(notes))


def _line(
    measure: str,
    values: tuple[float, float],
    found: Difference,
    gain: float,
    relative: bool = False,
    tolerance: float = 0.0,
) -> Line:
    """`gain` is positive if more is better. A `relative` difference is one of logarithms."""
    if found.low is None or found.high is None:  # every pair differs alike
        clear = found.n > 1 and abs(found.mean) > tolerance
    else:
        clear = found.low > tolerance or found.high < -tolerance
    clear = clear and (found.p_value is None or found.p_value < 0.05)
    verdict: Verdict = "unclear" if not clear else "better" if gain * found.mean > 0 else "worse"
    shown: Callable[[float], float] = math.expm1 if relative else float
    change, low, high = (x if x is None else shown(x) for x in (found.mean, found.low, found.high))
    return Line(measure, verdict, None, found.n, *values, change, low, high, relative)


def compared(before: Saved, after: Saved) -> Iterator[Line]:
    if not (same_examples(before, after) and same_tokens(before, after)):
        raise TamError("The two models cut the text into different tokens, so nothing pairs up.")
    ours, theirs = pairs_of(after), pairs_of(before)
    for key, words in _measures(after).items():
        metric, values = class_of(after.task).metric(key), (before.metrics[key], after.metrics[key])
        found = difference(theirs[metric.logarithm or key], ours[metric.logarithm or key])
        assert found is not None
        gain = {"higher": 1, "lower": -1, None: -sum(values)}[metric.better]
        yield _line(words, values, found, gain, bool(metric.logarithm), ROUNDING)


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
    if result.task == "perplexity":
        text = PurePath(settings["data"] or settings["dataset"]).name
        return {"perplexity": f"Perplexity, {text} in windows of {settings['max_length']:,}"}
    if result.task == "mmlu":
        asked = len(settings["subjects"])
        return {"accuracy": f"MMLU accuracy, {asked} of {len(SUBJECTS)} subjects"}
    return {"effect_size": f"Gender bias: {settings['weat']} effect size"}


def costs(speed: Saved) -> Iterator[Line]:
    """From the model's own run, in which it took turns with ordinary attention."""
    metrics, length = speed.metrics, f"{speed.document['settings']['length']:,}"
    for phase, words in (("prefill", "read, of"), ("decode", "generated, after")):
        keys = (f"{ORDINARY}{phase}_tokens_per_sec", f"{phase}_tokens_per_sec")
        turns = ({row["id"]: (math.log(row[key]), 1.0) for row in speed.samples} for key in keys)
        before, after = (geometric_mean(row[key] for row in speed.samples) for key in keys)
        found = difference(*turns)
        assert found is not None
        yield _line(f"Tokens a second {words} {length}", (before, after), found, 1, True, TOLERANCE)
    for key, words in (("peak_memory_mb", "Peak MB beyond the weights"), ("cache_mb", "Cache MB")):
        if key not in metrics:
            yield Line(words, "not run", "It cannot be measured on this device.")
            continue
        before, after = metrics[ORDINARY + key], metrics[key]
        change = after / before - 1
        verdict: Verdict = (
            "unclear" if abs(change) <= TOLERANCE else "worse" if change > 0 else "better"
        )
        yield Line(
            f"{words}, {length} tokens", verdict, None, 1, before, after, change, relative=True
        )


def tally(lines: list[Line]) -> str:
    words = ("better", "worse", "unclear", "not run")
    counts = ((sum(line.verdict == word for line in lines), word) for word in words)
    return ", ".join(f"{cell(count)} {word}" for count, word in counts if count) + "."
