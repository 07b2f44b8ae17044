"""Results that run along the layers or the positions, side by side."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from eval.base import Table
from eval.commands.compare.section import Section
from eval.core.results import Saved
from eval.output import plots
from eval.tasks.perplexity import draw_positions

MOST_HEADS = 10


def curves(task: str, runs: Mapping[str, Saved]) -> Section:
    section, details = Section(), {name: run.document["details"] for name, run in runs.items()}
    by_measure: dict[str, dict[str, plots.Series]] = {}
    for name, own in details.items():  # an architecture outside the table has no attention
        for measure, curve in own.get("by_layer", {}).items():
            by_measure.setdefault(measure, {})[name] = plots.Series(**curve)
    for measure, series in by_measure.items():
        title = f"{task}: {measure.replace('_', ' ')} by layer"
        section.figures[f"{task}_{measure}"] = partial(plots.lines, series, title, "layer", measure)
    if points := {name: d["by_position"] for name, d in details.items() if "by_position" in d}:
        section.figures[f"{task}_by_position"] = partial(draw_positions, points)
    return section


def moved_heads(runs: Mapping[str, Saved]) -> Section:
    """How each head's indirect effect moved from the first run to each other one."""
    section, details = Section(), {name: run.document["details"] for name, run in runs.items()}
    maps = {name: np.array(own["nie"]) for name, own in details.items() if "nie" in own}
    if len(maps) < 2:
        return section
    (first, before), *others = maps.items()
    for index, (name, after) in enumerate(others, start=1):
        if after.shape != before.shape:
            note = "Their layers and heads differ in number, so heads cannot be matched."
            section.tables.append(Table(f"Heads, {name} against {first}", ("",), [], note))
            continue
        change = after - before
        order = np.argsort(-np.abs(change), axis=None)[:MOST_HEADS]
        heads = zip(*np.unravel_index(order, change.shape), strict=True)
        lines = [
            (f"{i}.{h}", float(before[i, h]), float(after[i, h]), float(change[i, h]))
            for i, h in heads
        ]
        note = ""
        if before.std() and after.std():
            note = f"Correlation over all heads: {np.corrcoef(before.flat, after.flat)[0, 1]:.3f}."
        columns = ("layer.head", first, name, "change")
        section.tables.append(Table("Heads whose indirect effect moved most", columns, lines, note))
        section.figures[f"cma_change_{index}"] = partial(
            plots.heatmap, change, f"Indirect effects: {name} minus {first}",
            ("head", range(change.shape[1])), ("layer", range(change.shape[0])), "change",
            signed=True,
        )  # fmt: skip
        section.facts[f"nie_change_{index}"] = change.tolist()
    return section
