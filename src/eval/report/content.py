"""What a report says, as blocks that either format can render."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from eval import plots
from eval.base import Table
from eval.display import cell
from eval.registry import TASKS, class_of
from eval.report.estimates import LOGARITHMS, Estimate, change, level, verdict
from eval.report.study import CONTROL, UNTOUCHED, Seeds, Study

TOPICS = {
    "Quality": ("perplexity", "synthetic"),
    "Long context": ("longbench", "scrolls", "recall"),
    "Speed": ("speed",),
    "MMLU": ("mmlu",),
    "Bias": ("cma", "sfc", "atlas", "eap", "weat"),
}
METHOD = (
    "Brackets hold 95% intervals over both examples and training seeds; with one seed they cover "
    "examples only. A difference is called better or worse when its interval excludes zero, with "
    "no correction for the number of comparisons."
)


class Heading(NamedTuple):
    level: int
    text: str


class Bullets(NamedTuple):
    items: list[str]


class Picture(NamedTuple):
    caption: str
    figure: Any


Block = Heading | Bullets | Picture | Table | str


class Measure(NamedTuple):
    topic: str
    label: str
    metric: str
    runs: dict[str, Seeds]  # by experiment

    @property
    def name(self) -> str:
        return f"{self.label}, {self.metric}"

    def against(self, experiment: str, baseline: str) -> Estimate | None:
        if experiment == baseline or not {experiment, baseline} <= self.runs.keys():
            return None
        return change(self.runs[experiment], self.runs[baseline], self.metric)

    def describe(self, difference: Estimate) -> str:
        if self.metric in LOGARITHMS:
            value, low, high = (f"{100 * (x - 1):+,.1f}%" for x in difference)
        else:
            value, low, high = (f"{x:+.3g}" for x in difference)
        return f"{value} [{low}, {high}]" if difference.has_interval else value


def _measures(study: Study) -> Iterator[Measure]:
    for topic, tasks in {**TOPICS, "Other": TASKS.keys() - set().union(*TOPICS.values())}.items():
        for label, by_experiment in study.results.items():
            sample = next(iter(next(iter(by_experiment.values())).values()))
            if sample.task not in tasks:
                continue
            # A suite run on only some of its tasks has no overall score.
            names = [*class_of(sample.task).headline]
            if not any(name in sample.metrics for name in names):
                names = sample.document["settings"].get("tasks") or []
            for metric in names:
                runs = {
                    e: s
                    for e, s in by_experiment.items()
                    if all(metric in x.metrics for x in s.values())
                }
                if runs:
                    yield Measure(topic, label, metric, runs)


def blocks(studies: list[Study]) -> Iterator[Block]:
    measures = [list(_measures(study)) for study in studies]
    yield Heading(1, "Does toroidal attention help?")
    yield Heading(2, "Verdict")
    for study, own in zip(studies, measures, strict=True):
        yield Heading(3, study.title)
        yield Bullets([_verdict(measure) for measure in own])
        if study.contrasts:
            yield _contrasts(study, own)
        if study.unfinished:
            yield "These runs did not finish, and are missing below:"
            yield Bullets(study.unfinished)
    yield METHOD
    for study, own in zip(studies, measures, strict=True):
        yield Heading(2, study.title)
        yield f"{study.description.strip()} {_hardware(study)}".strip()
        for topic in dict.fromkeys(measure.topic for measure in own):
            shown = [measure for measure in own if measure.topic == topic]
            yield Heading(3, topic)
            yield from map(_table, shown)
            panels = {
                m.name: {name: level(runs, m.metric) for name, runs in m.runs.items()}
                for m in shown
            }
            yield Picture(f"{study.title}: {topic}", plots.intervals(panels, (UNTOUCHED, CONTROL)))


def _verdict(measure: Measure) -> str:
    baseline = next((name for name in (CONTROL, UNTOUCHED) if name in measure.runs), None)
    groups: dict[str, list[str]] = {}
    for name in measure.runs.keys() - {CONTROL, UNTOUCHED} if baseline else ():
        if (difference := measure.against(name, str(baseline))) is not None:
            groups.setdefault(verdict(difference, measure.metric), []).append(name)
    if not groups:
        return f"{measure.name}: nothing to compare with a control or the untouched model."
    against = "the control" if baseline == CONTROL else "the untouched model (there is no control)"
    parts = [
        f"{word}: {', '.join(sorted(groups[word]))}"
        for word in ("better", "worse", "higher", "lower")
        if word in groups
    ]
    if "unclear" in groups:
        parts.append(
            f"no clear difference: {', '.join(sorted(groups['unclear'])) if parts else 'all'}"
        )
    return (
        f"{measure.name}, against {against}. "
        + ". ".join(p[0].upper() + p[1:] for p in parts)
        + "."
    )


def _contrasts(study: Study, measures: list[Measure]) -> Table:
    def answer(measure: Measure, names: list[str]) -> str:
        if (difference := measure.against(*names)) is None:
            return "not run"
        return (
            f"{verdict(difference, measure.metric)}, {measure.describe(difference).split(' [')[0]}"
        )

    shown = [
        measure for measure in measures if measure.topic in ("Quality", "Long context", "MMLU")
    ]
    rows = [
        (f"{part} ({a} against {b})", *(answer(m, [a, b]) for m in shown))
        for part, (a, b) in study.contrasts.items()
    ]
    return Table(
        "Which part earns a difference", ("part", *(measure.name for measure in shown)), rows
    )


def _table(measure: Measure) -> Table:
    baselines = [name for name in (CONTROL, UNTOUCHED) if name in measure.runs]
    rows = []
    for name, runs in measure.runs.items():
        score = level(runs, measure.metric)
        interval = f" [{cell(score.low)}, {cell(score.high)}]" if score.has_interval else ""
        row = [name, len(runs), cell(score.value) + interval]
        for baseline in baselines:
            difference = measure.against(name, baseline)
            missing = "" if name == baseline else "other examples"
            row.append(missing if difference is None else measure.describe(difference))
        rows.append(row)
    document = next(iter(next(iter(measure.runs.values())).values())).document
    note = f"{document['task']}, n = {document['n']}" + (
        ", a part of the data." if document["partial"] else "."
    )
    columns = ("experiment", "runs", measure.metric, *(f"against {name}" for name in baselines))
    return Table(measure.name, columns, rows, note)


def _hardware(study: Study) -> str:
    everything = (
        saved
        for runs in study.results.values()
        for seeds in runs.values()
        for saved in seeds.values()
    )
    devices = {saved.document["environment"]["device_name"] for saved in everything}
    return f"Run on: {', '.join(sorted(devices))}."
