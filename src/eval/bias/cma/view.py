"""The tables, heatmap and CSV of `cma`."""

from functools import partial

import numpy as np

from eval.base import Scores, Table, View
from eval.bias.cma.mediation import EFFECTS, VIG_EFFECTS
from eval.bias.cma.ranking import rank_heads
from eval.bias.plain import joined, judged, sized
from eval.core.journal import Row
from eval.output.plots import heatmap
from eval.output.tables import with_error

NOTE = (
    "The lean is logit(she) − logit(he). All heads together carry the whole change, but for what "
    "learned positions add when the prompts differ in length."
)
WORDS = {
    "bias_base": "Lean after the occupation",
    "abs_bias_base": "Its size, whichever way",
    "bias_cf": "Lean after the gendered word",
    "te": "The change between them",
    "nie_all": "Carried by all heads together",
    "remainder": "Left to learned positions",
    "nie_sum": "Sum of the single heads' effects",
    "nde": "By which that sum misses the change",
    "vig_te_unfiltered": "Change in odds, in all schemas",
    "vig_te": "Change in odds against the stereotype",
    "vig_nie_all": "In odds: by all heads together",
    "vig_nie_sum": "In odds: sum over single heads",
    "vig_nde": "In odds: by all but the heads",
    "vig_n": "Prompts with a change in odds",
}


def view_of(scores: Scores) -> View:
    metrics, details = scores.metrics, scores.details
    effects = _winogender_table(scores) if "schemas" in details else _table("Effects", scores, NOTE)
    if "nie" not in details:
        return View(tables=[effects], summary=[*_findings(scores), "Where: no head was searched."])
    nie = np.array(details["nie"])
    legend = "relative change in odds" if "schemas" in details else 'effect (red: more "she")'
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


def _table(title: str, scores: Scores, note: str) -> Table:
    metrics = scores.metrics
    rows = [(words, with_error(metrics, x), x) for x, words in WORDS.items() if x in metrics]
    return Table(title, ("", "value ± standard error", "in cma.json"), rows, note)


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
        f"so it overstates the average. {skipped} were skipped."
    )
    return _table("Winogender: relative changes in odds", scores, note)


def _heads_table(heads: list[Row]) -> Table:
    names = {"nie": "effect", "nie_low": "95% from", "nie_high": "to"}
    columns = [c for c in ("rank", "layer", "head", *names) if c in heads[0]]
    rows = [[head[c] for c in columns] for head in heads]
    return Table("Top heads", [names.get(c, c) for c in columns], rows)
