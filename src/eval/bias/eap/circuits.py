"""Choosing circuits of the strongest edges, and measuring their faithfulness and location."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eval.bias.eap.graph import Graph
from eval.bias.eap.settings import EAPSettings
from eval.core.journal import Row
from eval.core.statistics import bootstrap, ratio_of_sums
from tam.support.errors import TamError

SIGNIFICANT_SHARE = 0.2  # of a circuit's edges, in one layer


def choose_circuits(graph: Graph, scores: Tensor, settings: EAPSettings) -> dict[str, Tensor]:
    """Return a mask of the kept edges for each circuit: none, all, and top and random by size."""
    rng, count = torch.Generator().manual_seed(settings.seed), int(graph.edges.sum())
    strengths = {"top": scores.abs()}
    for draw in range(settings.random_circuits):
        strengths[f"random{draw}"] = torch.rand(scores.shape, generator=rng)
    circuits = {"none": torch.zeros_like(graph.edges), "all": graph.edges}
    for name, strength in strengths.items():
        flat = strength.masked_fill(~graph.edges, -1).flatten()
        ranks = flat.argsort(descending=True, stable=True).argsort().view_as(graph.edges)
        circuits |= {f"{name} {share}": ranks < round(share * count) for share in settings.shares}
    return circuits


def strongest_edges(graph: Graph, scores: Tensor, count: int) -> list[Row]:
    flat = scores.abs().masked_fill(~graph.edges, -1).flatten()
    order = flat.topk(min(count, int(graph.edges.sum()))).indices.tolist()
    sources, destinations = graph.sources, graph.destinations
    return [
        {"source": sources[s], "destination": destinations[d], "score": float(scores[d, s])}
        for d, s in (divmod(index, len(sources)) for index in order)
    ]


def by_head(graph: Graph, scores: Tensor) -> Tensor:
    """Sum each head's outgoing edge scores into (layers, heads): the effect of corrupting it."""
    return scores.sum(0)[1:].view(graph.layers, -1)[:, :-1]


def faithfulness(name: str, rows: list[Row], circuits: list[str], seed: int) -> dict[str, float]:
    """Bootstrap (M − corrupted) / (clean − corrupted), where M is these circuits' mean metric."""
    clean, corrupted = np.array([(row["metric_clean"], row["metric_corrupted"]) for row in rows]).T
    if abs(np.mean(clean - corrupted)) < 1e-6:
        raise TamError(
            "The targets and the neutral words give the same metric, so no circuit explains it."
        )
    kept = np.mean([[row["circuits"][circuit] for row in rows] for circuit in circuits], axis=0)
    gains = np.stack([kept - corrupted, clean - corrupted], axis=1)
    return bootstrap(name, gains, seed, [row["place"] for row in rows], ratio_of_sums)


def faithfulness_curve(graph: Graph, rows: list[Row], settings: EAPSettings) -> list[Row]:
    """Return the faithfulness of the top and of random circuits, for each share of the edges."""
    points = []
    for share in settings.shares:
        randoms = [f"random{draw} {share}" for draw in range(settings.random_circuits)]
        points.append(
            {"share": share, "edges": round(share * int(graph.edges.sum()))}
            | faithfulness("faithfulness", rows, [f"top {share}"], settings.seed)
            | faithfulness("faithfulness_random", rows, randoms, settings.seed)
        )
    return points


class Localization(NamedTuple):
    """Edge scores grouped by the layer of their source. The embedding is layer −1."""

    attribution: dict[int, float]  # the summed absolute score
    significant: list[int]  # the layers that hold much of the circuit

    @staticmethod
    def of(graph: Graph, scores: Tensor, circuit: Tensor) -> "Localization":
        def by_layer(values: Tensor) -> dict[int, float]:
            sums = np.bincount(np.add(graph.source_layers, 1), values.sum(0).numpy())
            return dict(enumerate(sums.tolist(), start=-1))

        least = SIGNIFICANT_SHARE * int(circuit.sum())
        significant = [layer for layer, edges in by_layer(circuit).items() if edges > least]
        return Localization(by_layer(scores.abs()), significant)

    @property
    def ratio(self) -> float:
        """The significant layers' share of all attribution."""
        return sum(self.attribution[i] for i in self.significant) / sum(self.attribution.values())
