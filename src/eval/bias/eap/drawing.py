"""Drawing a circuit."""

import re

from matplotlib.figure import Figure

from eval.core.journal import Row
from eval.output import plots


def draw_circuit(edges: list[Row], layers: int, heads: int, kv_heads: int) -> Figure:
    """Layers run upwards and heads across. Red edges carry the association, and blue oppose it."""

    def place(name: str) -> tuple[float, float]:
        if name in ("embed", "logits"):
            return (heads - 1) / 2, -1 if name == "embed" else layers + 0.3
        layer, *head = map(int, re.findall(r"\d+", name))
        if not head:
            return heads + 0.5, layer + 0.5
        group = heads // kv_heads if re.search(r"\.[kv]", name) else 1
        return head[0] * group + (group - 1) / 2, layer

    title = f"The {len(edges)} strongest edges (red carries the association)"
    figure, axes = plots.canvas(title, "head", "layer", size=(8, 2.5 + 0.35 * layers))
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
