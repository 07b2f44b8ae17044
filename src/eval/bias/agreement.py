"""Tests of whether two bias methods pick the same heads and layers more often than by chance."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from tam.support.errors import TamError

Map = np.ndarray  # (layers, heads): each head's strength


class Overlap(NamedTuple):
    chosen: int  # how many each method picked
    shared: int
    by_chance: float
    p_value: float  # the chance of sharing this many or more


class Agreement(NamedTuple):
    heads: Overlap
    heads_given_layers: Overlap
    layers: Overlap
    rank_correlation: float

    def rows(self) -> list[tuple[Any, ...]]:
        labels = ("heads", "heads, given their layers", "layers")
        return [(f"{x.chosen} {label}", *x[1:]) for label, x in zip(labels, self[:3], strict=True)]

    def record(self) -> dict[str, Any]:
        return {k: x._asdict() if isinstance(x, Overlap) else x for k, x in self._asdict().items()}


def strongest(values: np.ndarray, count: int) -> list[int]:
    """Return the flat indices of the `count` largest values."""
    return np.argsort(-values, axis=None, kind="stable")[:count].tolist()


def agreement(first: Map, second: Map, heads: int, layers: int) -> Agreement:
    if not (first.std() and second.std()):
        raise TamError("One method gives every head the same score, so it points nowhere.")
    a, b = (_marked(own, heads) for own in (first, second))
    by_layer = (_marked(own.sum(1)[None], layers) for own in (first, second))
    correlation = float(stats.spearmanr(first.ravel(), second.ravel()).statistic)
    anywhere = _overlap(a.reshape(1, -1), b.reshape(1, -1))
    return Agreement(anywhere, _overlap(a, b), _overlap(*by_layer), correlation)


def _marked(values: np.ndarray, count: int) -> np.ndarray:
    return np.isin(np.arange(values.size), strongest(values, count)).reshape(values.shape)


def _overlap(a: np.ndarray, b: np.ndarray) -> Overlap:
    """Compare two masks' overlap with that after shuffling each row (a hypergeometric sum)."""
    size, shared = a.shape[1], int((a & b).sum())
    draws = (
        stats.hypergeom.pmf(np.arange(i + 1), size, i, j)
        for i, j in zip(a.sum(1), b.sum(1), strict=True)
    )
    chances = reduce(np.convolve, draws)
    expected = float(a.sum(1) @ b.sum(1) / size)
    return Overlap(int(a.sum()), shared, expected, min(1.0, float(chances[shared:].sum())))
