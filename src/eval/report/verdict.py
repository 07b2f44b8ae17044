"""The opening of a report: where the torus wins, where it does not, and which part earns it.

Every line counts all the toroidal settings that were tried, so that the best of many cannot pass
for the rule.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from eval.report.blocks import Block, Bullets, Heading
from eval.report.estimates import has_direction, level, verdict
from eval.report.measures import Measure
from eval.report.study import CONTROL, UNTOUCHED, Study

WORDS = ("better", "worse", "higher", "lower")  # of clear differences
UNDECIDED = {"unclear": "not clearly different", "guessing": "no better than guessing"}
MOST_NAMES = 3  # a longer list of experiments is only counted
METHOD = (
    "A trained run is set against the control, and one that trains nothing against the untouched "
    "model. Brackets hold 95% intervals over both examples and training seeds; with one seed they "
    "cover examples only. A difference is clear when its interval excludes zero, with no "
    "correction for the number of comparisons, so about one in twenty will be clear by chance. "
    "A run that is not clearly better than guessing wins nothing."
)


class Outcome(NamedTuple):
    experiment: str
    word: str
    difference: float


def _outcome(measure: Measure, experiment: str, baseline: str | None) -> Outcome | None:
    if (found := measure.against(experiment, baseline)) is None:
        return None
    word = verdict(found, measure.metric)
    if measure.guesses(experiment) and (word == "better" or measure.guesses(str(baseline))):
        word = "guessing"
    return Outcome(experiment, word, found.value)


def opening(studies: Sequence[tuple[Study, list[Measure]]]) -> Iterator[Block]:
    wins: list[str] = []
    rest: list[str] = []
    shifts: list[str] = []
    summaries = []
    for study, measures in studies:
        tests = []
        for measure in measures:
            if line := _finding(study, measure):
                (text, won), is_test = line, has_direction(measure.metric)
                (wins if won else rest if is_test else shifts).append(text)
                tests += [won] * is_test
        if tests:
            summaries.append(_summary(study, measures, tests))
    parts = [line for study, measures in studies for line in _parts(study, measures)]

    yield Heading(2, "Verdict")
    if not (wins or rest or shifts):
        yield "No toroidal run shares its examples with a control or the untouched model."
    elif summaries:
        yield Bullets(summaries)
    for title, lines in {
        "Where toroidal attention beats its control": wins,
        "Where it does not": rest,
        "Measures with no better direction": shifts,
        "Which part earns a difference": parts,
        "Runs that did not finish": [line for study, _ in studies for line in study.unfinished],
    }.items():
        if lines:
            yield from (Heading(3, title), Bullets(lines))
    yield METHOD


def _summary(study: Study, measures: list[Measure], won: list[bool]) -> str:
    text = f"{study.title}: some toroidal setting wins {sum(won)} of {len(won)} tests."
    if not any(won):
        text = f"{study.title}: toroidal attention wins no test, of {len(won)}."
    gains = [
        (abs(1 - level(m.runs[one], m.metric).value / base), part, m, outcome)
        for part, (one, other) in study.contrasts.items()
        for m in _scored(measures)
        if (outcome := _outcome(m, one, other)) and outcome.word == "better"
        if (base := level(m.runs[other], m.metric).value)
    ]
    if any(won) and gains:
        _, part, measure, outcome = max(gains, key=lambda gain: gain[0])
        amount = measure.amount(outcome.difference)
        text += f' The part that earns most is "{part}" ({amount} in {measure.name}).'
    return f"{text} {study.caveat.strip()}".strip()


def _scored(measures: list[Measure]) -> list[Measure]:
    return [m for m in measures if has_direction(m.metric) and m.topic != "Speed"]


def _finding(study: Study, measure: Measure) -> tuple[str, bool] | None:
    """One test's line, and whether any toroidal run won there."""
    toroidal: list[Outcome] = []
    plain: list[Outcome] = []
    for name in (name for name in measure.runs if name not in (CONTROL, UNTOUCHED)):
        if outcome := _outcome(measure, name, study.baseline_of(name, measure.runs)):
            (toroidal if study.is_toroidal(name) else plain).append(outcome)
    if not toroidal:
        return None
    groups = {word: [o for o in toroidal if o.word == word] for word in (*WORDS, *UNDECIDED)}
    clauses = [_clause(measure, group, len(toroidal)) for group in groups.values() if group]
    text = f"{study.title}, {measure.name}: {'; '.join(clauses)}."
    if groups["better"] and (rivals := [o for o in plain if o.word == "better"]):
        text += f" With no torus, {_listed(measure, rivals)} won too."
    if CONTROL not in measure.runs:
        text += " This is against the untouched model (there is no control)."
    return text, bool(groups["better"])


def _clause(measure: Measure, group: list[Outcome], total: int) -> str:
    word = group[0].word
    count = f"{len(group)} of {total} " if total > 1 else ""
    if word in UNDECIDED:
        return count + UNDECIDED[word]
    if len(group) <= MOST_NAMES:
        return f"{count}{word}: {_listed(measure, group)}"
    ordered = sorted(group, key=lambda outcome: outcome.difference)
    return f"{count}{word}, from {_listed(measure, [ordered[0], ordered[-1]], ' to ')}"


def _listed(measure: Measure, outcomes: list[Outcome], joint: str = ", ") -> str:
    return joint.join(f"{o.experiment} ({measure.amount(o.difference)})" for o in outcomes)


def _parts(study: Study, measures: list[Measure]) -> Iterator[str]:
    for part, (one, other) in study.contrasts.items():
        groups: dict[str, list[str]] = {}
        for measure in _scored(measures):
            if outcome := _outcome(measure, one, other):
                change = f"{measure.name} ({measure.amount(outcome.difference)})"
                groups.setdefault(outcome.word, []).append(change)
        if groups:
            yield f"{study.title}. {part} ({one} against {other}): {_clear(groups)}."


def _clear(groups: Mapping[str, list[str]]) -> str:
    clauses = [f"{word} on {', '.join(groups[word])}" for word in WORDS if word in groups]
    return "; ".join(clauses) or "no clear difference"
