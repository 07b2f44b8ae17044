"""A detailed comparison of MMLU runs: where each model is wrong, and how."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import combinations

from eval.base import Table
from eval.commands.compare.scores import Section
from eval.core.journal import Row
from eval.core.results import Saved
from eval.output import plots
from eval.tasks.mmlu.data import LETTERS

SHOWN = 5
CHANCE = 1 / len(LETTERS)

Answers = Mapping[str, Mapping[str, Row]]  # by run, by question


def mistakes(runs: Mapping[str, Saved]) -> Section:
    answers = {name: {row["id"]: row for row in run.samples} for name, run in runs.items()}
    section = _subjects(runs)
    for part in (_letters, _shared, _only_one):
        section.add(part(answers))
    return section


def _subjects(runs: Mapping[str, Saved]) -> Section:
    subjects = next(iter(runs.values())).document["settings"]["subjects"]
    scores, errors = (
        {
            name: [run.metrics.get(f"accuracy_{s}{part}", 0.0) for s in subjects]
            for name, run in runs.items()
        }
        for part in ("", "_stderr")
    )
    lines = []
    for subject, *values in zip(subjects, *scores.values(), strict=True):
        best, worst = (
            ", ".join(
                name for name, value in zip(runs, values, strict=True) if value == pick(values)
            )
            for pick in (max, min)
        )
        lines.append((subject, *values, *(("tie", "tie") if best == worst else (best, worst))))
    extremes, facts = [], {}
    for name, values in scores.items():
        ranked = sorted(zip(values, subjects, strict=True))
        ends = (ranked[::-1][:3], ranked[:3])
        extremes.append((name, *(", ".join(f"{s} {v:.2f}" for v, s in end) for end in ends)))
        facts[name] = [subject for _, subject in ranked[:SHOWN]]
    note = "Differences on one subject are mostly noise: see the paired test."
    title = "MMLU accuracy ± one standard error; the dashed line is chance"
    return Section(
        [
            Table("Accuracy by subject", ("subject", *runs, "best", "worst"), lines, note),
            Table("Strongest and weakest topics", ("run", "strongest", "weakest"), extremes),
        ],
        {"mmlu_subjects": partial(plots.bars, subjects, scores, title, "accuracy", errors, CHANCE)},
        {"weakest_subjects": facts},
    )


def _letters(answers: Answers) -> Section:
    def shares(letters: list[str]) -> list[float]:
        return [letters.count(letter) / max(1, len(letters)) for letter in LETTERS]

    picked = {
        name: shares([row["prediction"] for row in rows.values() if not row["correct"]])
        for name, rows in answers.items()
    }
    key = shares([row["answer"] for row in next(iter(answers.values())).values()])
    lines = [*((name, *values) for name, values in picked.items()), ("(the right answers)", *key)]
    title = "Letters picked when wrong"
    note = "A model with no position bias is near 0.25 on each."
    draw = partial(plots.bars, LETTERS, picked, title, "share of mistakes", None, CHANCE)
    return Section(
        [Table(title, ("run", *LETTERS), lines, note)],
        {"mmlu_wrong_letters": draw},
        {"letters_when_wrong": picked},
    )


def _shared(answers: Answers) -> Section:
    groups = [*combinations(answers, 2), *([tuple(answers)] if len(answers) > 2 else [])]
    lines, questions = [], list(next(iter(answers.values())))
    for group in groups:
        given = [[answers[name][question] for name in group] for question in questions]
        missed = [rows for rows in given if not any(row["correct"] for row in rows)]
        alike = sum(len({row["prediction"] for row in rows}) == 1 for rows in missed)
        share = alike / len(missed) if missed else None
        lines.append((" & ".join(group), len(missed), alike, share, alike / len(questions)))
    columns = ("runs", "all wrong", "same wrong answer", "share of those", "share of all questions")
    note = "Two models that guess independently would share a third of their common mistakes."
    facts = [dict(zip(columns, line, strict=True)) for line in lines]
    return Section(
        [Table("Shared mistakes", columns, lines, note)], facts={"shared_mistakes": facts}
    )


def _only_one(answers: Answers) -> Section:
    right = Counter(q for rows in answers.values() for q, row in rows.items() if row["correct"])
    only = {
        name: [
            question for question, row in rows.items() if row["correct"] and right[question] == 1
        ]
        for name, rows in answers.items()
    }
    examples = [
        (name, question, " ".join(answers[name][question]["question"].split())[:80])
        for name, questions in only.items()
        for question in questions[:SHOWN]
    ]
    title = "Questions that only one run gets right"
    tables = [Table(title, ("run", "questions"), [(name, len(q)) for name, q in only.items()])]
    if examples:
        note = "compare.json lists them all."
        tables.append(Table("The first of those", ("run", "id", "question"), examples, note))
    return Section(tables, facts={"only_one_right": only})
