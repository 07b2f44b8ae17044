"""What a report says: the verdict, then each study's scores beside its baselines."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from eval.base import Table
from eval.core.naming import span
from eval.output import plots
from eval.output.report.blocks import Block, Commands, Heading, Picture
from eval.output.report.estimates import level
from eval.output.report.measures import Measure, measures_of
from eval.output.report.study import CONTROL, UNTOUCHED, Study
from eval.output.report.verdict import opening
from eval.output.tables import cell

NEED_DEPTH = ("fusion_mode", "fusion_rank", "pe")  # without effect at depth 1


def blocks(studies: list[Study], planned: list[Study]) -> Iterator[Block]:
    measured = [(study, measures_of(study)) for study in studies]
    yield Heading(1, "Does toroidal attention help?")
    yield from opening(measured)
    for study, measures in measured:
        yield from _study(study, measures)
    for study in planned:
        yield Heading(2, f"Not run: {study.title}")
        yield f"{study.description.strip()} There are no results. This would give them:".strip()
        yield Commands([study.command])


def _study(study: Study, measures: list[Measure]) -> Iterator[Block]:
    yield Heading(2, study.title)
    yield f"{study.description.strip()} Run on: {', '.join(study.devices)}.".strip()
    if study.command:
        yield Commands([study.command])
    yield _settings(study)
    for topic in dict.fromkeys(measure.topic for measure in measures):
        shown = [measure for measure in measures if measure.topic == topic]
        yield Heading(3, topic)
        if panels := dict(filter(None, (_panel(study, measure) for measure in shown))):
            yield Picture(f"{study.title}: {topic}", plots.intervals(panels))
        yield from map(_scores, shown)


def _panel(study: Study, measure: Measure) -> tuple[str, plots.Intervals] | None:
    """Each run's difference from its baseline. Separate intervals would hide what pairing shows."""
    found = {
        name: difference[:3]
        for name in measure.runs
        if name not in (CONTROL, UNTOUCHED)
        if (difference := measure.against(name, study.baseline_of(name, measure.runs)))
    }
    even, kind = (1.0, "ratio to") if measure.metric.logarithm else (0.0, "difference from")
    hint = f"; {measure.metric.better} is better" if measure.metric.better else ""
    return (
        (measure.name, plots.Intervals(found, even, f"{kind} its baseline{hint}"))
        if found
        else None
    )


def _settings(study: Study) -> Table:
    """The settings in which the experiments differ, in the first converted layer of each."""
    layers = {name: study.layers_of(name) for name in study.experiments}
    first = {name: asdict(next(iter(own.values()))) for name, own in layers.items() if own}
    fields = next(iter(first.values()), {})
    varied = [f for f in fields if len({settings[f] for settings in first.values()}) > 1]
    rows = [
        (name, span(list(own)) or None, *(_setting(first.get(name, {}), f) for f in varied))
        for name, own in layers.items()
    ]
    return Table("Settings", ("experiment", "layers", *varied), rows)


def _setting(settings: Mapping[str, Any], name: str) -> object:
    value = None if settings.get("depth") == 1 and name in NEED_DEPTH else settings.get(name)
    return str(value).lower() if isinstance(value, bool) else value


def _scores(measure: Measure) -> Table:
    baselines = [name for name in (CONTROL, UNTOUCHED) if name in measure.runs]
    rows = []
    for name, runs in measure.runs.items():
        score = level(runs, measure.key)
        interval = f" [{cell(score.low)}, {cell(score.high)}]" if score.has_interval else ""
        row = [name, len(runs), cell(score.value) + interval]
        for baseline in baselines:
            difference = measure.against(name, baseline)
            missing = "itself" if name == baseline else "other examples"
            row.append(missing if difference is None else measure.describe(difference))
        rows.append(row)
    document = measure.sample.document
    note = f"n = {document['n']}" + (", a part of the data" if document["partial"] else "")
    note += "" if measure.chance is None else f"; guessing gives {cell(measure.chance)}"
    columns = ("experiment", "runs", "score", *(f"against {name}" for name in baselines))
    return Table(measure.name, columns, rows, note)
