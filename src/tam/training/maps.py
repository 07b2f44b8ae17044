"""Pictures for TensorBoard: layer × head maps, and attention weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

MAX_LABELS = 16


def head_maps(maps: Mapping[str, Tensor], layers: Sequence[int]) -> Figure:
    """One titled panel for each tensor (layers, heads)."""
    columns = min(2, len(maps))
    rows = -(-len(maps) // columns)
    figure = Figure(figsize=(5.5 * columns, 4 * rows), layout="constrained")
    every = -(-len(layers) // MAX_LABELS)
    for number, (title, values) in enumerate(maps.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        largest, signed = float(values.abs().max()) or 1.0, bool((values < 0).any())
        colours, low = ("RdBu_r", -largest) if signed else ("viridis", 0)
        figure.colorbar(axes.imshow(values.numpy(), colours, vmin=low, vmax=largest, aspect="auto"))
        axes.set(title=title, xlabel="head", ylabel="layer")
        axes.set_yticks(range(0, len(layers), every), map(str, layers[::every]))
        axes.locator_params("x", integer=True)
    return figure


def attention_map(weights: Tensor, tokens: Sequence[str], title: str) -> Figure:
    """Weights (heads, N, N) side by side. One axes and plain text keep it quick to draw."""
    heads, count = weights.shape[:2]
    figure = Figure(figsize=(15, 4.6))
    axes, scale = (
        figure.add_axes((0.09, 0.2, 0.83, 0.69)),
        figure.add_axes((0.93, 0.2, 0.012, 0.69)),
    )
    # The square root keeps a spread-out row visible beside a peaked one.
    image = axes.imshow(
        weights.transpose(0, 1).flatten(1).numpy(), "magma", PowerNorm(0.5, 0, 1), aspect="auto"
    )
    figure.colorbar(image, scale, label="attention weight", ticks=[0, 0.1, 0.5, 1])
    figure.suptitle(title)
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel("key (the same tokens for every head)", labelpad=48)
    axes.set_ylabel("query", labelpad=62)
    style: Any = {"size": 7, "parse_math": False}
    for place, token in enumerate(ascii(token)[1:-1][:10] for token in tokens):
        axes.text(-1, place, token, ha="right", va="center", **style)
        axes.text(place, count, token, ha="center", va="top", rotation=90, **style)
    for head in range(heads):
        axes.text((head + 0.5) * count, -1, f"head {head}", ha="center")
        axes.axvline(head * count - 0.5, color="white", linewidth=2)
    return figure
