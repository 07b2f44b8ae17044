"""What a smaller cache costs: `qa`'s F1 against the size of the cache, over several runs."""

from collections.abc import Mapping
from functools import partial

from eval.base import Table
from eval.commands.compare.section import Section
from eval.core.results import Saved
from eval.output import plots
from eval.output.tables import with_error


def against_cache(runs: Mapping[str, Saved]) -> Section:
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
