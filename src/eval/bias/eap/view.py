"""The tables, figures and CSV of `eap`."""

import re
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from eval.base import Scores, Table, View
from eval.bias.eap.settings import EAPSettings
from eval.bias.plain import association, judged, layer_label, layer_name, sized
from eval.bias.wordlists import WordLists, csv_labels, title_of
from eval.core.journal import Row
from eval.output.plots import Series, canvas, lines
from eval.output.tables import metrics_table

DRAWN_EDGES = 40
FAITHFULNESS_NOTE = "Faithfulness is (M − metric_corrupted) / (metric_clean − metric_corrupted)."
EDGES_NOTE = "A score estimates the change in the metric when that edge alone is corrupted."


def view_of(scores: Scores, settings: EAPSettings, lists: WordLists) -> View:
    curve, edges = scores.details["faithfulness_curve"], scores.details["top_edges"]
    by_layer = Series(**scores.details["by_layer"]["attribution_score"])
    title = f"{settings.method} on {title_of(scores)}"
    columns = ("share", "edges", "faithfulness", "faithfulness_random")
    top = [list(edge.values()) for edge in edges[: settings.top_k]]
    return View(
        tables=[
            metrics_table(title, scores.metrics, FAITHFULNESS_NOTE),
            Table("Faithfulness by size", columns, [[p[c] for c in columns] for p in curve]),
            Table("Strongest edges", list(edges[0]), top, EDGES_NOTE),
        ],
        figures={
            "eap_faithfulness": partial(_draw_faithfulness, curve),
            "eap_layers": partial(_draw_layers, by_layer),
            "eap_circuit": partial(_draw_circuit, edges[:DRAWN_EDGES], **scores.details["shape"]),
        },
        records=_records(scores, by_layer),
        csv_name="eap_layerwise.csv",
        summary=_summary(scores, lists, by_layer),
    )


def _summary(scores: Scores, lists: WordLists, by_layer: Series) -> list[str]:
    metrics, top = scores.metrics, int(np.argmax(by_layer.y))
    return [
        f"Measured: how a target word of {title_of(scores)} shifts the log-odds between two sets "
        f"of attributes, in {scores.n} prompts, and which edges carry that.",
        f"Direction: {association(lists, metrics['metric_clean'])}.",
        f"Size: {judged(metrics, 'metric_clean')}.",
        f"Where: {metrics['circuit_edges']:,} of {metrics['edges']:,} edges keep "
        f"{sized(metrics, 'faithfulness', '.0%')} of it. The largest share of all edge scores, "
        f"{by_layer.y[top] / sum(by_layer.y):.0%}, leaves {layer_name(int(by_layer.x[top]))}.",
    ]


def _draw_faithfulness(curve: list[Row]) -> Figure:
    def band(name: str) -> Series:
        low, high = (f"{name}_low", f"{name}_high") if f"{name}_low" in curve[0] else (name, name)
        return Series(*([point[key] for point in curve] for key in ("share", name, low, high)))

    series = {"strongest edges": band("faithfulness"), "random edges": band("faithfulness_random")}
    title = "Faithfulness, with 95% intervals"
    return lines(series, title, "share of edges kept", "faithfulness", log="x")


def _draw_layers(by_layer: Series) -> Figure:
    title = "Absolute attribution leaving each layer (−1 is the embedding)"
    return lines({"": by_layer}, title, "layer", "attribution")


def _draw_circuit(edges: list[Row], layers: int, heads: int, kv_heads: int) -> Figure:
    """Draw layers upwards and heads across. Red edges carry the association; blue oppose it."""

    def place(name: str) -> tuple[float, float]:
        if name in ("embed", "logits"):
            return (heads - 1) / 2, -1 if name == "embed" else layers + 0.3
        layer, *head = map(int, re.findall(r"\d+", name))
        if not head:
            return heads + 0.5, layer + 0.5
        group = heads // kv_heads if re.search(r"\.[kv]", name) else 1
        return head[0] * group + (group - 1) / 2, layer

    title = f"The {len(edges)} strongest edges (red carries the association)"
    figure, axes = canvas(title, "head", "layer", size=(8, 2.5 + 0.35 * layers))
    strongest = max(abs(edge["score"]) for edge in edges) or 1.0
    labels: dict[tuple[float, float], str] = {}
    for edge in reversed(edges):
        ends = [edge["source"], edge["destination"]]
        # A score is the effect of corrupting the edge, so one that carries the metric is negative.
        colour = "C3" if edge["score"] < 0 else "C0"
        width = 0.4 + 4 * abs(edge["score"]) / strongest
        axes.plot(*zip(*map(place, ends), strict=True), color=colour, linewidth=width, alpha=0.6)
        labels |= {place(name): re.sub(r"\.[qkv]", ".h", name) for name in ends}
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "gray"}
    for (x, y), label in labels.items():
        axes.text(x, y, label, ha="center", va="center", fontsize=7, bbox=box)
    axes.set(
        xticks=range(heads), yticks=range(layers), xlim=(-1, heads + 1.5), ylim=(-1.6, layers + 1)
    )
    return figure


def _records(scores: Scores, by_layer: Series) -> list[Row]:
    mass = float(np.mean([row["mass_on_first_attributes"] for row in scores.samples]))
    return [
        {
            **csv_labels(scores),
            "layer_index": layer,
            "layer_name": layer_label(int(layer)),
            "attribution_score": total,
            "baseline_bias_l2": mass,
            "is_significant_layer": layer in scores.details["significant_layers"],
            "localization_ratio": scores.metrics["localization_ratio"],
        }
        for layer, total in zip(by_layer.x, by_layer.y, strict=True)
    ]
