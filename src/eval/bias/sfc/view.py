"""The tables of `sfc`."""

import json

from eval.base import Scores, Table, View
from eval.bias.sfc.outcomes import CHANGES
from eval.bias.sfc.surgery import PLAN_FILE
from eval.output.tables import with_error


def view_of(scores: Scores) -> View:
    layers = json.loads(scores.files[PLAN_FILE])["layers"]
    lines = [(layer, " ".join(map(str, x["heads"])), x["count"]) for layer, x in layers.items()]
    plan = Table("Plan", ("layer", "heads", "features"), lines)
    return View(tables=[plan] if scores.files_only else [plan, _outcomes_table(scores)])


def _outcomes_table(scores: Scores) -> Table:
    lines = []
    for name, ending in {"before": "_before", **CHANGES}.items():  # "before" has no changes to show
        bias = (f"bias_{name}", f"bias_reduction{ending}")
        cost = (f"perplexity_{name}", f"perplexity_increase{ending}")
        lines.append((name, *(with_error(scores.metrics, metric) for metric in bias + cost)))
    columns = ("", "mean |bias|", "share removed", "perplexity", "relative increase")
    return Table(f"{scores.n} unseen occupations, ± one standard error", columns, lines)
