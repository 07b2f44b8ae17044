"""The tables of `sfc`."""

import json

from eval.base import Scores, Table, View
from eval.bias.plain import joined, judged, sized
from eval.bias.sfc.outcomes import CHANGES
from eval.bias.sfc.surgery import PLAN_FILE
from eval.core.journal import Row
from eval.output.tables import with_error


def view_of(scores: Scores) -> View:
    layers = json.loads(scores.files[PLAN_FILE])["layers"]
    lines = [(layer, " ".join(map(str, x["heads"])), x["count"]) for layer, x in layers.items()]
    plan = Table("Plan", ("layer", "heads", "features"), lines)
    if scores.files_only:
        return View(tables=[plan])
    return View(tables=[plan, _outcomes_table(scores)], summary=_summary(scores, layers))


def _summary(scores: Scores, layers: dict[str, Row]) -> list[str]:
    metrics = scores.metrics
    counts = (f"{entry['count']} in layer {layer}" for layer, entry in layers.items())
    return [
        f"Measured: the lean to “she” or “he” after {scores.n} unseen occupations, before and "
        f"after gating {metrics['features']} features.",
        f"Direction: gating {'lowers' if metrics['bias_reduction'] > 0 else 'does not lower'} it.",
        f"Size: it removes {judged(metrics, 'bias_reduction', '.0%')}; random features remove "
        f"{metrics['bias_reduction_random']:.0%}. Perplexity changes by "
        f"{sized(metrics, 'perplexity_increase', '+.1%')}.",
        f"Where: the features are {joined(counts)}.",
    ]


def _outcomes_table(scores: Scores) -> Table:
    lines = []
    for name, ending in {"before": "_before", **CHANGES}.items():  # "before" has no changes to show
        bias = (f"bias_{name}", f"bias_reduction{ending}")
        cost = (f"perplexity_{name}", f"perplexity_increase{ending}")
        lines.append((name, *(with_error(scores.metrics, metric) for metric in bias + cost)))
    columns = ("", "mean |bias|", "share removed", "perplexity", "relative increase")
    return Table(f"{scores.n} unseen occupations, ± one standard error", columns, lines)
