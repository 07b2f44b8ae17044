"""The opening of a report: where the torus wins, where it does not, and which part earns it.

Every line counts all the toroidal settings that were tried, so that the best of many cannot pass
for the rule.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from eval.output.report.blocks import Block, Bullets, Heading
from eval.output.report.estimates import level, verdict
from eval.output.report.measures import Measure
from eval.output.report.study import CONTROL, UNTOUCHED, Study

WORDS = ("better", "worse", "higher", "lower")  # of clear differences
UNDECIDED = {"unclear": "not clearly different", "guessing": "no better than guessing"}
BASELINE_WORDS = {CONTROL: "its control", UNTOUCHED: "the untouched model"}
MOST_NAMES = 3  # a longer list of experiments is only counted
METHOD = (
    "A run's baseline is the control, if that was trained alike, and otherwise the untouched "
    "model. Brackets hold 95% intervals over both examples and training seeds; with one seed they "
    "cover examples only. A difference is clear when its interval excludes zero, with no "
    "correction for the number of comparisons, so about one in twenty will be clear by chance. "
    "A run that is not clearly better than guessing wins nothing."
)


class Outcome(NamedTuple):
    experiment: str
    word: str
    difference: float


class Finding(NamedTuple):
    """How the toroidal settings did in one test."""

    measure: Measure
    counts: Counter[str]  # of their outcomes' words
    text: str
    baselines: set[str | None]


def _outcome(measure: Measure, experiment: str, baseline: str | None) -> Outcome | None:
    if (found := measure.against(experiment, baseline)) is None:
        return None
    word = verdict(found, measure.metric)
    if measure.guesses(experiment) and (word == "better" or measure.guesses(str(baseline))):
        word = "guessing"
    return Outcome(experiment, word, found.value)


def opening(studies: Sequence[tuple[Study, list[Measure]]]) -> Iterator[Block]:
    findings: list[Finding] = []
    summaries = []
    for study, measures in studies:
        # Rates from different processes follow the machine's load. Speed is judged by its ratios.
        own = [f for m in measures if not m.key.endswith("_per_sec") if (f := _finding(study, m))]
        if tests := [finding for finding in own if finding.measure.metric.better]:
            summaries.append(_summary(study, measures, tests))
        findings += own
    lost = [finding for finding in findings if not finding.counts["better"]]

    yield Heading(2, "Verdict")
    if not findings:
        yield "No toroidal run shares its examples with a control or the untouched model."
    elif summaries:
        yield Bullets(summaries)
    for title, lines in {
        "Where toroidal attention beats its baseline": [
            f.text for f in findings if f.counts["better"]
        ],
        "Where it does not": [f.text for f in lost if f.measure.metric.better],
        "Measures with no better direction": [f.text for f in lost if not f.measure.metric.better],
        "Which part earns a difference": [line for pair in studies for line in _parts(*pair)],
        "Runs that did not finish": [line for study, _ in studies for line in study.unfinished],
    }.items():
        if lines:
            yield from (Heading(3, title), Bullets(lines))
    yield METHOD


def _summary(study: Study, measures: list[Measure], tests: list[Finding]) -> str:
    won = [f for f in tests if f.counts["better"]]
    lost = [f for f in tests if f.counts["worse"] and not f.counts["better"]]
    used = {name for finding in tests for name in finding.baselines}
    rival = "its baseline" if len(used) > 1 else BASELINE_WORDS[str(*used)]
    if not any(CONTROL in measure.runs for measure in measures):
        rival += " (there is no control)"
    wins = _tests(won, "better") or "no test"
    sentences = [f"{study.title}: toroidal attention beats {rival} in {wins}."]
    if lost:
        sentences.append(f"It is worse in {_tests(lost, 'worse')}.")
    if level_with := [f for f in tests if not f.counts["better"] + f.counts["worse"]]:
        sentences.append(f"It gains nothing in {_tests(level_with)}.")
    if won and (part := _largest_part(study, measures)):
        sentences.append(f"The largest gain is from: {part[0].lower()}{part[1:]}.")
    return " ".join([*sentences, study.caveat.strip()]).strip()


def _tests(findings: list[Finding], word: str = "") -> str:
    """Each with the settings that earned this word. Many on one topic are only counted."""
    named = []
    for topic in dict.fromkeys(finding.measure.topic for finding in findings):
        own = [finding for finding in findings if finding.measure.topic == topic]
        if len(own) > MOST_NAMES:
            earned, tried = sum(f.counts[word] for f in own), sum(f.counts.total() for f in own)
            share = f" ({earned} of their {tried} comparisons)" if word and tried > len(own) else ""
            named.append(f"{len(own)} tests of {topic.lower()}{share}")
            continue
        for measure, counts, *_ in own:
            several = word and counts.total() > 1
            named.append(
                measure.name
                + (f" ({counts[word]} of {counts.total()} settings)" if several else "")
            )
    return ", ".join(named)


def _largest_part(study: Study, measures: list[Measure]) -> str | None:
    """The contrast with the largest clear gain, relative to its baseline's score."""
    gains = [
        (abs(1 - level(m.runs[one], m.key).value / base), part)
        for part, (one, other) in study.contrasts.items()
        for m in _scored(measures)
        if (outcome := _outcome(m, one, other)) and outcome.word == "better"
        if (base := level(m.runs[other], m.key).value)
    ]
    return max(gains)[1] if gains else None


def _scored(measures: list[Measure]) -> list[Measure]:
    return [m for m in measures if m.metric.better and m.topic != "Speed"]


def _finding(study: Study, measure: Measure) -> Finding | None:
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
    baselines = {study.baseline_of(outcome.experiment, measure.runs) for outcome in toroidal}
    if CONTROL not in baselines:
        text = f"{text.removesuffix('.')}, against the untouched model."
    return Finding(measure, Counter(outcome.word for outcome in toroidal), text, baselines)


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
    clauses = [f"{word} in {', '.join(groups[word])}" for word in WORDS if word in groups]
    return "; ".join(clauses) or "no clear difference"
