"""The opening of a report: its finding, where the runs win and lose, and which part earns it.

Every row counts all the settings that were tried, so that the best of many cannot pass for the
rule.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from eval.base import Table
from eval.core.paired import METHOD, ONE_SEED, Change, Verdict, first_of, is_trained
from eval.core.summary import chosen_of
from eval.output.report.finding import Comparison, remarks
from eval.output.report.formats import Block, Bullets, Heading
from eval.output.report.measures import Measure, against
from eval.output.report.study import Study

MOST_NAMES = 3  # of a longer list, only the two ends are named
BASELINES = (
    "A run's baseline is its control, if that was trained alike, and otherwise the untouched "
    "model. Where there is neither, it is the first model."
)
OTHER_RATES = (
    "Tuning gave {} another model.lm_lr than the control, which alone can make a difference. To "
    "tell, compare with a control at that rate, in an experiment with `tune: false`."
)

Changes = Mapping[str, Change]  # by label


def finding(study: Study, measures: list[Measure]) -> list[str]:
    """Say in a sentence how each run did against its baseline."""
    runs = []
    for name in study.contenders:
        by_baseline: dict[str, list[Measure]] = {}
        for measure in measures:
            if name in measure.runs and (baseline := study.baseline_of(name, measure.runs)):
                by_baseline.setdefault(baseline, []).append(measure)
        runs += [against(own, name, baseline) for baseline, own in by_baseline.items()]
    return Comparison(runs, remarks(study.results.values()) + _other_rates(study)).finding()


def _other_rates(study: Study) -> list[str]:
    """Name the runs for which tuning chose another rate after transfer than for their control.

    Under distillation a higher rate gains perplexity and loses closeness to the untouched model.
    Tuning weighs both, so a run can beat its control in perplexity by its rate alone.
    """
    rates = {
        name: trials[chosen_of(trials)]["flags"].get("model.lm_lr")
        for name, trials in study.tuning.items()
    }
    others = [
        name
        for name in study.contenders
        if name in rates and rates.get(study.control_of(name) or name, rates[name]) != rates[name]
    ]
    return [OTHER_RATES.format(", ".join(others))] * bool(others)


def opening(studies: Sequence[tuple[Study, list[Measure]]]) -> Iterator[Block]:
    yield Heading(2, "Verdict")
    tables: list[Block] = [table for pair in studies for table in _tables(*pair) if table.rows]
    yield from tables or ["No run shares its examples and its tokenizer with a baseline."]
    if unfinished := [line for study, _ in studies for line in study.unfinished]:
        yield from (Heading(3, "Runs that did not finish"), Bullets(unfinished))
    yield f"{BASELINES} {METHOD}"


def _tables(study: Study, measures: list[Measure]) -> Iterator[Table]:
    measures = [measure for measure in measures if measure.is_judged]
    notes = [
        study.caveat.strip(),
        "There is no control." * (study.has_torus and not study.controls),
    ]
    runs = (seeds for measure in measures for seeds in measure.runs.values())
    if any(len(seeds) == 1 and is_trained(first_of(seeds).document["model"]) for seeds in runs):
        notes.append(ONE_SEED)
    by_measure = {measure.name: _against_baselines(study, measure) for measure in measures}
    title = f"{study.title}: each run against its baseline"
    yield _table(title, "measure", by_measure, " ".join(filter(None, notes)))
    by_part = {
        f"{part} ({one} against {other})": {
            m.name: found for m in measures if m.metric.better and (found := m.against(one, other))
        }
        for part, (one, other) in study.contrasts.items()
    }
    yield _table(f"{study.title}: which part earns a difference", "part", by_part)


def _against_baselines(study: Study, measure: Measure) -> Changes:
    return {
        name + ", with no torus" * (study.has_torus and not study.is_toroidal(name)): found
        for name, found in measure.against_baselines(study).items()
    }


def _table(title: str, heading: str, rows: Mapping[str, Changes], note: str = "") -> Table:
    seen = {change.verdict for changes in rows.values() for change in changes.values()}
    verdicts = [word for word in get_args(Verdict) if word in seen | {"better", "worse", "unclear"}]
    lines = [(name, *(_cell(own, word) for word in verdicts)) for name, own in rows.items() if own]
    return Table(title, (heading, *verdicts), lines, note)


def _cell(changes: Changes, verdict: Verdict) -> str | None:
    own = sorted((x.amounts[0], name) for name, x in changes.items() if x.verdict == verdict)
    count = f"{len(own)} of {len(changes)}"
    if not own or verdict == "unclear":
        return count if own else None
    named = [f"{name} ({changes[name].describe(interval=False)})" for _, name in own]
    listed = "; ".join(named) if len(named) <= MOST_NAMES else f"from {named[0]} to {named[-1]}"
    return f"{count}: {listed}"
