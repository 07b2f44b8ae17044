"""Aggregating a suite's graded rows into scores and tables."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from eval.base import Pairs, Scores, Table
from eval.core.journal import Row
from eval.tasks.longcontext.metrics import ROUGE_TYPES
from tam.support.digests import digest_of

# Each summary score, and the tasks or earlier summaries that it is the mean of.
Averages = Mapping[str, Collection[str]]

COUNTS = {
    "prompts_cut": "prompts cut",
    "percent_of_tokens_cut": "% of tokens cut",
    "unscorable": "unscorable",
}


def summarize(
    rows: Mapping[str, list[Row]], metrics: dict[str, float], averages: Averages
) -> Scores:
    samples = [row for own in rows.values() for row in own]
    means = _means(metrics, averages)
    return Scores(
        metrics=metrics | means,
        n=len(samples),
        # Saved predictions hold no prompts, and must pair with the run that made them.
        data=digest_of(sorted((row["id"], row["answers"]) for row in samples)),
        resolved={"tasks": list(rows)},
        details={
            "tasks": {task: _counts(own) for task, own in rows.items()},
            "averages": means,
            # The metrics of saved predictions are the tasks' scores alone.
            "stderr": {task: metrics.get(f"{task}_stderr") for task in rows},
        },
        samples=samples,
    )


def pairs(rows: list[Row], averages: Averages) -> Pairs:
    """Return each example's term in its task's score, and in each average over that task."""
    found: dict[str, dict[str, tuple[float, float]]] = {}
    for task in sorted({row["task"] for row in rows}):
        own = [row for row in rows if row["task"] == task]
        values = {"": [row["score"] for row in own]} if "score" in own[0] else _rouge_terms(own)
        for ending, terms in values.items():
            found[task + ending] = {r["id"]: (x, 1.0) for r, x in zip(own, terms, strict=True)}
    for name, parts in averages.items():
        if all(part in found for part in parts):  # the parts count equally, whatever their sizes
            totals = {part: sum(weight for _, weight in found[part].values()) for part in parts}
            found[name] = {
                unit: (value, weight / totals[part])
                for part in parts
                for unit, (value, weight) in found[part].items()
            }
    return found


def _rouge_terms(rows: list[Row]) -> dict[str, list[float]]:
    """Return each example's term in each ROUGE type, and in their linearised geometric mean."""
    by_type = np.array([[row[kind] for row in rows] for kind in ROUGE_TYPES])
    means = by_type.mean(1, keepdims=True)
    terms = np.cbrt(means.prod()) * (by_type / means.clip(min=1e-12)).mean(0)
    named = zip(ROUGE_TYPES, by_type.tolist(), strict=True)
    return {"": terms.tolist()} | {f"_{kind}": values for kind, values in named}


def tables(title: str, scores: Scores) -> list[Table]:
    details, n = scores.details, Counter(row["task"] for row in scores.samples)
    lines = [
        (
            task,
            n[task],
            f"{scores.metrics[task]:.2f}",
            details["stderr"][task],
            *map(own.get, COUNTS),
        )
        for task, own in details["tasks"].items()
    ]
    note = "A category or overall score is given only when all of its tasks were scored."
    by_task = Table(title, ("task", "n", "score", "stderr", *COUNTS.values()), lines, note)
    means = [
        (name, f"{mean:.2f}")
        for name, mean in details["averages"].items()
        if not name.endswith("_stderr")
    ]
    return [by_task, Table("Averages", ("category", "score"), means)] if means else [by_task]


def _counts(rows: list[Row]) -> dict[str, float | None]:
    counts: dict[str, float | None] = dict.fromkeys(COUNTS)
    if "cut_tokens" in rows[0]:
        cut, kept = (sum(row[name] for row in rows) for name in ("cut_tokens", "prompt_tokens"))
        counts["prompts_cut"] = sum(row["cut_tokens"] > 0 for row in rows)
        counts["percent_of_tokens_cut"] = 100 * cut / (cut + kept)
    counts["unscorable"] = sum(row.get("unscorable", False) for row in rows)
    return counts


def _means(metrics: dict[str, float], averages: Averages) -> dict[str, float]:
    known = dict(metrics)
    for name, parts in averages.items():
        if all(part in known for part in parts):
            known[name] = sum(known[part] for part in parts) / len(parts)
            if all(f"{part}_stderr" in known for part in parts):
                variance = sum(known[f"{part}_stderr"] ** 2 for part in parts)
                known[f"{name}_stderr"] = variance**0.5 / len(parts)
    return {name: value for name, value in known.items() if name not in metrics}
