"""The positions of some tokens, in each row of a batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

Bounds = list[tuple[int, int]]  # by row: a lowest and a highest position


@dataclass(frozen=True)
class Positions:
    """One row may stand for all. Consecutive positions are plain numbers, and stall no GPU."""

    starts: list[int]  # left padding lies at negative positions
    size: int
    listed: Tensor | None = None  # (B or 1, size), on the CPU, if they are not consecutive

    def cut(self, part: slice) -> "Positions":
        kept = range(self.size)[part]
        listed = None if self.listed is None else self.listed[:, part]
        return Positions([first + kept.start for first in self.starts], len(kept), listed)

    def tensor(self) -> Tensor:
        """(B or 1, size), on the CPU."""
        if self.listed is not None:
            return self.listed
        return torch.tensor(self.starts)[:, None] + torch.arange(self.size)

    def bounds(self) -> Bounds:
        if self.listed is not None:
            return list(zip(*(x.tolist() for x in self.listed.aminmax(dim=1)), strict=True))
        return [(start, start + self.size - 1) for start in self.starts]

    def inside(self, bounds: Bounds) -> Tensor:
        """(B or 1, size)"""
        low, high = torch.tensor(bounds).T[..., None]
        return (self.tensor() >= low) & (self.tensor() <= high)

    def extent(self, bounds: Bounds) -> slice:
        """The fewest columns that hold, in every row, all positions within its bounds."""
        if self.listed is not None:
            found = self.inside(bounds).any(0).nonzero()
            return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)
        rows = zip(self.starts, bounds, strict=True)
        parts = [(max(0, low - j), min(self.size, high - j + 1)) for j, (low, high) in rows]
        parts = [(start, stop) for start, stop in parts if start < stop] or [(0, 0)]
        return slice(min(start for start, _ in parts), max(stop for _, stop in parts))
