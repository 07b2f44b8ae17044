"""Layer × head maps, for TensorBoard."""

from collections.abc import Mapping, Sequence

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
