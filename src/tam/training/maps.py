"""Draw figures for TensorBoard: layer × head heat maps, and attention weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

MAX_LABELS = 16


def head_maps(maps: Mapping[str, Tensor], layers: Sequence[int]) -> Figure:
    """Return a figure with one titled heat map for each tensor (layers, heads)."""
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
    """Draw attention weights (heads, N, N), two to a row. One axes and plain text keep it fast."""
    heads, count = weights.shape[:2]
    rows, labels = -(-heads // 2), [ascii(token)[1:-1].strip()[:9] for token in tokens]
    even = F.pad(weights, (0, 0, 0, 0, 0, heads % 2), value=math.nan)
    mosaic = even.unflatten(0, (rows, 2)).permute(0, 2, 1, 3).reshape(rows * count, 2 * count)
    figure = Figure(figsize=(7, 6.4))
    axes = figure.add_axes((0.15, 0.16, 0.72, 0.78), xticks=[], yticks=[], title=title)
    # The square root keeps a spread-out row visible beside a peaked one.
    image = axes.imshow(mosaic.numpy(), "magma", PowerNorm(0.5, 0, 1), aspect="auto")
    scale = figure.add_axes((0.885, 0.16, 0.025, 0.78))
    figure.colorbar(image, scale, label="attention weight", ticks=[0, 0.1, 0.5, 1])
    axes.set_xlabel("key", labelpad=55)
    axes.set_ylabel("query", labelpad=58)
    style: Any = {"size": 9, "parse_math": False}
    for place, label in enumerate(labels * rows):
        axes.text(-0.8, place, label, ha="right", va="center", **style)
    for place, label in enumerate(labels * 2):
        axes.text(place, rows * count - 0.2, label, ha="center", va="top", rotation=90, **style)
    for head in range(heads):
        row, column = divmod(head, 2)
        axes.text((column + 1) * count - 1, row * count + 1, f"head {head}", ha="right", c="white")
    axes.axvline(count - 0.5, color="white")
    axes.axhline(count - 0.5, color="white")
    return figure
