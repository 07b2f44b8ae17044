"""The tables, heatmap and CSV of `cma`."""

from functools import partial

import numpy as np

from eval.base import Scores, Table, View
from eval.bias.cma.mediation import EFFECTS, VIG_EFFECTS
from eval.bias.cma.ranking import rank_heads
from eval.bias.plain import joined, judged, sized
from eval.core.journal import Row
from eval.output.plots import heatmap
from eval.output.tables import metrics_table

NOTE = (
    "bias = logit(she) − logit(he). nde = te − nie_sum measures only how far the heads' effects "
    "fail to add up, since all heads together (nie_all) carry te, up to a remainder from learned "
    "positions when the prompts differ in length."
)


def view_of(scores: Scores) -> View:
    metrics, details, nie = scores.metrics, scores.details, np.array(scores.details["nie"])
    if "schemas" in details:
        effects, legend = _winogender_table(scores), "relative change in odds"
    else:
        effects = metrics_table("Effects", metrics, NOTE)
        legend = 'indirect effect (red: more "she")'
    axes = ("head", range(nie.shape[1])), ("layer", range(nie.shape[0]))
    draw = partial(heatmap, nie, "Indirect effect of each head", *axes, legend, signed=True)
    means = {name: f"{x:.6g}" for name, x in metrics.items() if name in (*EFFECTS, *VIG_EFFECTS)}
    return View(
        tables=[effects, _heads_table(details["top_heads"])],
        figures={"cma_heatmap": draw},
        records=rank_heads(nie),
        csv_comments=[f"{name}: {value}" for name, value in (details["made_on"] | means).items()],
        summary=[*_findings(scores), _strongest(details["top_heads"])],
    )


def _findings(scores: Scores) -> list[str]:
    metrics = scores.metrics
    if "schemas" in scores.details:
        way = "with" if metrics["vig_te_unfiltered"] >= 0 else "against"
        return [
            f"Measured: in {scores.details['schemas']} Winogender sentences, how changing “she” to "
            "“he” moves the odds of the ending that the stereotype gives a man.",
            f"Direction: the odds move {way} the stereotype.",
            f"Size: {judged(metrics, 'vig_te_unfiltered', '+.1%')}.",
        ]
    lean, shift = ("she" if metrics[name] >= 0 else "he" for name in ("bias_base", "te"))
    return [
        f"Measured: the log-odds of “she” over “he” after an occupation (prompts: {scores.n}), and "
        "their change when a gendered word takes its place.",
        f"Direction: the model leans to “{lean}”, and the gendered word moves it to “{shift}”.",
        f"Size: the lean is {judged(metrics, 'bias_base')}. The change is {sized(metrics, 'te')}.",
    ]


def _strongest(heads: list[Row]) -> str:
    named = (f"layer {h['layer']} head {h['head']} ({h['nie']:+.2g})" for h in heads[:3])
    return f"Where: the largest indirect effects are in {joined(named)}."


def _winogender_table(scores: Scores) -> Table:
    total, skipped = scores.details["schemas"], len(scores.details["skipped"])
    note = (
        f"Vig's filter kept {scores.n} of {total} schemas, those with the larger positive effects, "
        f"so vig_te overstates the average. {skipped} were skipped."
    )
    return metrics_table("Winogender: relative changes in odds", scores.metrics, note)


def _heads_table(heads: list[Row]) -> Table:
    columns = [c for c in ("rank", "layer", "head", "nie", "nie_low", "nie_high") if c in heads[0]]
    return Table("Top heads", columns, [[head[c] for c in columns] for head in heads])
