"""Comparisons that only some tasks have: by layer, by position, by head and by cache size."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from eval.base import Table
from eval.commands.compare.scores import Section
from eval.core.results import Saved
from eval.output import plots
from eval.output.tables import with_error
from eval.tasks.perplexity import draw_positions

MOST_HEADS = 10


def curves(task: str, runs: Mapping[str, Saved]) -> Section:
    section, details = Section(), {name: run.document["details"] for name, run in runs.items()}
    by_measure: dict[str, dict[str, plots.Series]] = {}
    for name, own in details.items():  # an unsupported architecture has no attention curves
        for measure, curve in own.get("by_layer", {}).items():
            by_measure.setdefault(measure, {})[name] = plots.Series(**curve)
    for measure, series in by_measure.items():
        title = f"{task}: {measure.replace('_', ' ')} by layer"
        section.figures[f"{task}_{measure}"] = partial(plots.lines, series, title, "layer", measure)
    if points := {name: d["by_position"] for name, d in details.items() if "by_position" in d}:
        section.figures[f"{task}_by_position"] = partial(draw_positions, points)
    return section


def moved_heads(runs: Mapping[str, Saved]) -> Section:
    """Show how each head's indirect effect moved from the first run to each other one."""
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
        title = f"Indirect effects: {name} minus {first}"
        axes = ("head", range(change.shape[1])), ("layer", range(change.shape[0]))
        draw = partial(plots.heatmap, change, title, *axes, "change", signed=True)
        section.figures[f"cma_change_{index}"] = draw
        section.facts[f"nie_change_{index}"] = change.tolist()
    return section


def against_cache(runs: Mapping[str, Saved]) -> Section:
    """Show each `qa` run's F1 against the size of its KV cache."""
    points = sorted(
        (length, run.metrics[f"cache_mb_{length}"], name)
        for name, run in runs.items()
        for length in run.document["settings"]["lengths"]
        if f"cache_mb_{length}" in run.metrics
    )
    if not points:
        return Section()
    lines = []
    series: dict[str, list[tuple[float, ...]]] = {}
    for length, size, name in points:
        metrics = runs[name].metrics
        lines.append((f"{length:,}", name, size, with_error(metrics, f"f1_{length}")))
        series.setdefault(f"{length:,} tokens", []).append((size, metrics[f"f1_{length}"]))
    curves = {name: plots.Series(*zip(*own, strict=True)) for name, own in series.items()}
    title = "F1 against the size of the cache"
    return Section(
        [Table(title, ("length", "run", "cache, MB", "F1"), lines)],
        {"qa_cache": partial(plots.lines, curves, title, "cache, MB", "F1", "x")},
    )
