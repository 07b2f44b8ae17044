"""The content of a report: its finding and verdicts, then each study's scores."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from eval.base import Table
from eval.core.naming import span
from eval.core.paired import chance_of, first_of, level, same_examples, same_tokens
from eval.core.summary import CONTROL, chosen_of
from eval.output import plots
from eval.output.report.formats import Block, Bullets, Commands, Heading, Picture
from eval.output.report.measures import Measure, measures_of
from eval.output.report.study import Study
from eval.output.report.verdict import finding, opening
from eval.output.tables import cell
from tam.attention.config import TorusConfig
from tam.attention.recipes import describe

NEED_DEPTH = ("fusion_mode", "fusion_rank", "pe")  # without effect at depth 1
CACHE, WEIGHED = "cache_mb", ("Quality", "Long context")  # a metric, and the topics set against it


def blocks(studies: list[Study], planned: list[Study]) -> Iterator[Block]:
    measured = [(study, measures_of(study)) for study in studies]
    yield Heading(1, _title(studies))
    for study, measures in measured:
        if sentences := finding(study, measures):
            yield from [f"{study.title}:"] * (len(studies) > 1)
            yield Bullets(sentences)
    yield from opening(measured)
    for study, measures in measured:
        yield from _study(study, measures)
    for study in planned:
        yield Heading(2, f"Not run: {study.title}")
        yield f"{study.description.strip()} There are no results. This would give them:".strip()
        yield Commands([study.command])


def _title(studies: list[Study]) -> str:
    if any(study.has_torus for study in studies):
        return "Does toroidal attention help?"
    if sum(len(study.experiments) for study in studies) == 1:
        return f"How does {studies[0].title} score?"
    return "How do these models compare?"


def _study(study: Study, measures: list[Measure]) -> Iterator[Block]:
    yield Heading(2, study.title)
    yield f"{study.description.strip()} Run on: {', '.join(study.devices)}.".strip()
    if study.command:
        yield Commands([study.command])
    if any(map(study.layers_of, study.experiments)):
        yield _settings(study)
    if study.tuning:
        yield _tuning(study)
    yield from _against_cache(study, measures)
    for topic in dict.fromkeys(measure.topic for measure in measures):
        shown = [measure for measure in measures if measure.topic == topic]
        yield Heading(3, topic)
        if panels := dict(filter(None, (_panel(study, measure) for measure in shown))):
            yield Picture(f"{study.title}: {topic}", plots.intervals(panels))
        yield from (_scores(study, measure) for measure in shown)


def _panel(study: Study, measure: Measure) -> tuple[str, plots.Intervals] | None:
    """Return a panel of paired differences from baselines, which separate intervals would hide."""
    changes = measure.against_baselines(study)
    even = 1.0 if measure.metric.logarithm else 0.0
    # Without an interval, the change stands for its own bounds.
    found = {name: even + np.resize(own.amounts, 3) for name, own in changes.items()}
    label = f"{'ratio to' if even else 'difference from'} its baseline"
    label += f"; {measure.metric.better} is better" if measure.metric.better else ""
    return (measure.name, plots.Intervals(found, even, label)) if found else None


def _against_cache(study: Study, measures: list[Measure]) -> Iterator[Block]:
    """Draw quality against the cache's size, for each `speed` task in which the sizes differ."""
    chief: dict[str, Measure] = {}  # the first of each task
    for measure in measures:
        if measure.topic in WEIGHED and measure.metric.better:
            chief.setdefault(measure.label, measure)
    for label, runs in study.results.items():
        known = {name: x for name, x in runs.items() if CACHE in first_of(x).metrics}
        if len({first_of(x).document["data_digest"] for x in known.values()}) != 1:
            continue
        sizes = {name: first_of(x).metrics[CACHE] for name, x in known.items()}
        panels = {x.name: points for x in chief.values() if (points := _points(x, sizes))}
        if len(set(sizes.values())) < 2 or not panels:
            continue
        settings = first_of(next(iter(known.values()))).document["settings"]
        tokens = settings["batch_size"] * settings["length"]
        x = f"cache after a prompt of {tokens:,} tokens, MB"
        title = "Quality against the cache's size" + f" ({label})" * (label != "speed")
        yield Heading(3, title)
        yield Picture(f"{study.title}: {title}", plots.scatters(panels, x))
        note = "The bars above are each score's own 95% interval. Paired differences are narrower."
        yield Table("Cache", ("experiment", x), list(sizes.items()), note)


def _points(measure: Measure, sizes: Mapping[str, float]) -> dict[str, plots.Point]:
    """Return the runs' points, of those that were scored as the first was, and so share an axis."""
    return {
        name: plots.Point(sizes[name], *level(runs, measure.key))
        for name, runs in measure.runs.items()
        if name in sizes
        and all(same(measure.sample, first_of(runs)) for same in (same_examples, same_tokens))
    }


def _tuning(study: Study) -> Table:
    candidates = next(iter(study.tuning.values()))
    rows = [
        (name, *(x["objective"] for x in own.values()), chosen_of(own))
        for name, own in study.tuning.items()
    ]
    note = "Each cell is what training minimises, on held-out text, after a trial. " + " ".join(
        f"{name}: {', '.join(f'{flag} {value}' for flag, value in x['flags'].items())}."
        for name, x in candidates.items()
    )
    return Table("Tuning", ("experiment", *candidates, "chosen"), rows, note)


def _settings(study: Study) -> Table:
    """Tabulate the settings in which the experiments' first converted layers differ."""
    layers = {name: study.layers_of(name) for name in study.experiments}
    recipes = {name: next(iter(own.values())) for name, own in layers.items() if own}
    first = {name: asdict(x) for name, x in recipes.items() if isinstance(x, TorusConfig)}
    fields = next(iter(first.values()), {})
    varied = [f for f in fields if len({settings[f] for settings in first.values()}) > 1]
    if len(first) < len(recipes):
        first = {
            name: first.get(name, {}) | {"attention": describe(x)} for name, x in recipes.items()
        }
        varied.insert(0, "attention")
    rows = [
        (name, span(list(own)) or None, *(_setting(first.get(name, {}), f) for f in varied))
        for name, own in layers.items()
    ]
    return Table("Settings", ("experiment", "layers", *varied), rows)


def _setting(settings: Mapping[str, Any], name: str) -> object:
    value = None if settings.get("depth") == 1 and name in NEED_DEPTH else settings.get(name)
    return str(value).lower() if isinstance(value, bool) else value


def _scores(study: Study, measure: Measure) -> Table:
    def against(name: str, baseline: str | None) -> str | None:
        if baseline is None or name == baseline or baseline not in measure.runs:
            return "itself" if name == baseline else None
        found = measure.against(name, baseline)
        if found is not None:
            return found.describe()
        is_alike = same_examples(*(first_of(measure.runs[x]) for x in (name, baseline)))
        return "another tokenizer" if is_alike else "other examples"

    reference = [study.reference] if study.reference else []
    rows = []
    for name, runs in measure.runs.items():
        score = []
        if not measure.is_between:
            value, low, high = level(runs, measure.key)
            score = [cell(value) + (f" [{cell(low)}, {cell(high)}]" if low < high else "")]
        control = [against(name, study.control_of(name))] if study.controls else []
        rows.append([name, len(runs), *score, *control, *(against(name, x) for x in reference)])
    document, chance = measure.sample.document, chance_of(measure.sample, measure.key)
    note = f"n = {document['n']}" + (", a part of the data" if document["partial"] else "")
    note += "" if chance is None else f"; guessing gives {cell(chance)}"
    baselines = [CONTROL] * bool(study.controls) + reference
    own = () if measure.is_between else ("score",)
    columns = ("experiment", "runs", *own, *(f"against {name}" for name in baselines))
    return Table(measure.name, columns, rows, note)
