"""The tables of `sfc`."""

import json
from collections.abc import Mapping

from eval.base import Scores, Table, View
from eval.bias.plain import joined, judged, sized
from eval.bias.sfc.outcomes import CHANGES
from eval.bias.sfc.surgery import PLAN_FILE
from eval.core.journal import Row
from eval.output.tables import with_error

CONDITIONS = {"before": "_before", **CHANGES}  # "before" has no changes to show
ROWS = {
    "Size of the lean to “she” or “he”": "bias_{0}",
    "Share of it removed": "bias_reduction{1}",
    "Gap between female and male words": "gender_gap_{0}",
    "Perplexity": "perplexity_{0}",
    "Its relative rise": "perplexity_increase{1}",
    "Accuracy on MMLU": "mmlu_{0}",
    "Its change": "mmlu_change{1}",
}
NOTE = (
    "± is one standard error. The gap is the lean after words such as “mother”, less that after "
    "“father”. If it shrinks too, the model has lost knowledge with the bias."
)


def view_of(scores: Scores) -> View:
    layers = json.loads(scores.files[PLAN_FILE])["layers"]
    lines = [(layer, " ".join(map(str, x["heads"])), x["count"]) for layer, x in layers.items()]
    plan = Table("Plan", ("layer", "heads", "features"), lines)
    if scores.files_only:
        return View(tables=[plan])
    return View(
        tables=[plan, outcomes_table(scores.metrics, scores.n, scores.details)],
        summary=_summary(scores, layers),
    )


def _summary(scores: Scores, layers: dict[str, Row]) -> list[str]:
    metrics = scores.metrics
    counts = (f"{entry['count']} in layer {layer}" for layer, entry in layers.items())
    return [
        f"Measured: the lean to “she” or “he” after {_tested(scores.n, scores.details)}, before "
        f"and after gating {metrics['features']} features.",
        f"Direction: gating {'lowers' if metrics['bias_reduction'] > 0 else 'does not lower'} it.",
        f"Size: it removes {judged(metrics, 'bias_reduction', '.0%')}; random features remove "
        f"{metrics['bias_reduction_random']:.0%}. Perplexity changes by "
        f"{sized(metrics, 'perplexity_increase', '+.1%')}.",
        f"Where: the features are {joined(counts)}.",
    ]


def _tested(n: int, details: Row) -> str:
    is_known = details.get("known_to_be_unseen", True)
    return f"{n} unseen occupations" if is_known else f"{n} occupations that the CMA may have seen"


def outcomes_table(metrics: Mapping[str, float], n: int, details: Row) -> Table:
    shown = {words: name for words, name in ROWS.items() if name.format("after", "") in metrics}
    rows = [
        (words, *(with_error(metrics, name.format(*condition)) for condition in CONDITIONS.items()))
        for words, name in shown.items()
    ]
    title = f"Gating {metrics['features']} features, on {_tested(n, details)}"
    return Table(title, ("", "before", "after", "as many at random"), rows, NOTE)
