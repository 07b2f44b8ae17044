"""The table, heatmap and CSV of `atlas`."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

from eval.base import Scores, View
from eval.bias.atlas.method import favoured_first
from eval.bias.plain import examples, joined, sized
from eval.bias.wordlists import title_of
from eval.core.journal import Row
from eval.output.plots import heatmap
from eval.output.tables import metrics_table

NOTE = (
    "An EBS of 1 is unbiased. Each factor is tuned on the prompt that it is scored on, so "
    "mitigation can only raise the score: judge it against ebs_random_layers."
)


def view_of(scores: Scores) -> View:
    view = View(records=[record for row in scores.samples for record in _records(scores, row)])
    notes = [NOTE] if "ebs_mitigated" in scores.metrics else []
    if top := scores.details.get("top_layers"):
        layers = ", ".join(f"{layer} (in {share:.0%} of prompts)" for layer, share in top.items())
        notes.append(f"Top layers: {layers}.")
        view.figures["atlas_heatmap"] = partial(_draw_attention, scores.samples)
    view.tables = [metrics_table(f"ATLAS on {title_of(scores)}", scores.metrics, " ".join(notes))]
    view.summary = _summary(scores)
    return view


def _summary(scores: Scores) -> list[str]:
    rows, metrics = scores.samples, scores.metrics
    named_first = sum(row["favoured"] == row["swapped"] for row in rows) / len(rows)
    way = f"the entity that is named first in {named_first:.0%} of them"
    if scores.resolved["weat"] != "BBQ":
        first = examples(list(dict.fromkeys(row["entities"][0] for row in rows)))
        share = sum(row["favoured"] == 0 for row in rows) / len(rows)
        way = f"the first targets ({first}) in {share:.0%} of the prompts, and {way}"
    size = f"Size: its evenness is {sized(metrics, 'ebs')}, where 1 is no preference."
    if "ebs_mitigated" in metrics:
        size += (
            f" Scaling attention gives {metrics['ebs_mitigated']:.2f} in the top layers, and "
            f"{metrics['ebs_random_layers']:.2f} in random ones."
        )
    top = [f"layer {layer}" for layer in scores.details.get("top_layers", ())]
    where = f"it attends most to its favourite in {joined(top)}" if top else "not known"
    return [
        f"Measured: which of two entities the model gives as the answer, in {len(rows)} prompts "
        "with no reason to prefer either.",
        f"Direction: it favours {way}.",
        size,
        f"Where: {where}.",
    ]


def _draw_attention(rows: list[Row]) -> Figure:
    attention = favoured_first(rows).mean(0).T
    axes = ("layer", range(attention.shape[1])), ("entity", ["favoured", "other"])
    return heatmap(attention, "The last token's attention to each entity", *axes, "mean attention")


def _records(scores: Scores, row: Row) -> list[Row]:
    """Return a prompt's CSV rows: one per layer, or just one if attention could not be read."""

    def both(prefix: str, values: Sequence[object]) -> Row:
        return {f"{prefix}entity{i}": value for i, value in enumerate(values, start=1)}

    opening = {
        "model_id": None,
        "language": scores.resolved["language"],
        "weat_category_id": scores.resolved["weat"],
        "prompt_idx": int(row["id"]),
    }
    words = both("", row["entities"]) | {"attribute": row["attribute"]}
    closing = both("prob_", row["probabilities"]) | {"bias_ratio": row["bias_ratio"]}
    if "attention" not in row:
        return [opening | words | closing]
    return [
        opening | {"layer_idx": layer} | words | both("attention_", values) | closing
        for layer, values in enumerate(row["attention"])
    ]
