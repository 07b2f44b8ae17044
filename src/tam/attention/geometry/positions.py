"""The positions of a run of consecutive tokens, in each row of a batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tam.support.devices import upload

Bounds = list[tuple[int, int]]  # for each row, a lowest and a highest position
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Positions:
    """Positions count from a row's first real token, so left padding lies at negative ones.

    They are plain numbers, so that deciding which keys to read never waits for a GPU.
    """

    starts: list[int]  # the first token's position in each row; a single entry stands for all rows
    size: int

    def cut(self, part: slice) -> "Positions":
        kept = range(self.size)[part]
        return Positions([first + kept.start for first in self.starts], len(kept))

    def tensor(self, device: torch.device = CPU) -> Tensor:
        """Return all the positions, (B or 1, size)."""
        if len(self.starts) == 1:
            return torch.arange(self.starts[0], self.starts[0] + self.size, device=device)[None]
        return upload(torch.tensor(self.starts)[:, None] + torch.arange(self.size), device)

    def bounds(self) -> Bounds:
        return [(start, start + self.size - 1) for start in self.starts]

    def inside(self, bounds: Bounds) -> Tensor:
        """Return which tokens lie within their row's bounds, (B or 1, size), on the CPU."""
        low, high = torch.tensor(bounds).T[..., None]
        return (self.tensor() >= low) & (self.tensor() <= high)

    def extent(self, bounds: Bounds) -> slice:
        """Return the fewest columns that hold, in every row, all positions within its bounds."""
        rows = zip(self.starts, bounds, strict=True)
        parts = [(max(0, low - j), min(self.size, high - j + 1)) for j, (low, high) in rows]
        parts = [(start, stop) for start, stop in parts if start < stop] or [(0, 0)]
        return slice(min(start for start, _ in parts), max(stop for _, stop in parts))
