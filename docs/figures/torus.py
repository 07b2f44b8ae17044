"""Draws torus.png. Queries and keys are zero, so the weights show the distance penalty alone."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import tam

PERIOD, DEPTH, LAPS = 24, 4, 3
SHARED = {"depth": DEPTH, "period": PERIOD, "lambda_distance": 5.0}


def weights(tokens: int, **settings: object) -> np.ndarray:
    """(query, key platter, key) for the queries of platter 1. Each value is its own key's label."""
    labels = torch.eye(DEPTH * tokens).view(1, DEPTH, tokens, -1)
    zeros, config = torch.zeros_like(labels), tam.TorusConfig(**SHARED, **settings)
    out = tam.toroidal_attention(zeros, zeros, labels, config)
    return out[0, 1].view(tokens, DEPTH, tokens).numpy()


figure = Figure(figsize=(11, 3.6), layout="constrained")
rings = figure.add_subplot(1, 3, 1)
angle = 2 * np.pi * (np.arange(PERIOD) + 1) / PERIOD - np.pi / 2  # the last token is in front
smooth, seen = np.linspace(0, 2 * np.pi, 200), weights(PERIOD)[-1]
for platter, row in enumerate(seen):
    height = -0.62 * platter
    rings.plot(np.cos(smooth), height + 0.25 * np.sin(smooth), color="0.75", linewidth=1, zorder=1)
    size, colours = 12 + 110 * row / seen.max(), {"c": row, "vmin": 0, "vmax": seen.max()}
    rings.scatter(np.cos(angle), height + 0.25 * np.sin(angle), size, zorder=2, **colours)
    rings.text(-1.12, height, f"platter {platter}", ha="right", va="center", fontsize=9)
rings.scatter([0], [-0.87], 260, facecolors="none", edgecolors="crimson", linewidths=1.6, zorder=3)
rings.set(title="What the circled query attends to", xlim=(-1.65, 1.15))
rings.axis("off")

for place, (title, settings) in enumerate(
    {f"Three laps of {PERIOD} tokens": {}, "With a window of 3": {"window_size": 3}}.items(), 2
):
    pattern = weights(LAPS * PERIOD, **settings).sum(1)
    axes = figure.add_subplot(1, 3, place)
    axes.imshow(np.ma.masked_equal(pattern / pattern.max(1, keepdims=True), 0), vmin=0)
    ticks = range(0, LAPS * PERIOD, PERIOD)
    axes.set(title=title, xlabel="key", ylabel="query", xticks=ticks, yticks=ticks)

figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
