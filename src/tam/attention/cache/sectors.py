"""What a cache keeps for chosen sectors: each row's packed ones, and every token's mark."""

import torch
from torch import Tensor

from tam.attention.cache.buffer import Buffer
from tam.attention.geometry.problem import Groups
from tam.attention.sectors.packing import Packed
from tam.attention.sectors.reading import in_sectors


class SectorStore:
    """A sector is packed whole as its first key leaves the collar."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.rows: list[Packed] = []
        self._marks: Buffer | None = None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.rows) + (0 if self._marks is None else self._marks.nbytes)

    def pack(
        self,
        recent: Tensor,
        groups: Groups,
        firsts: list[int],
        leaving: int,
        inv_freq: Tensor | None,
    ) -> None:
        """Of keys and values (2, B, G, 1, 1, N, W), whose rows begin at the positions `firsts`."""
        rows = []
        for row, first in enumerate(firsts):
            sectors = torch.arange(self._begun(first), self._begun(first + leaving))
            if self.rows and not len(sectors):
                rows.append(self.rows[row])
                continue
            k, v = recent[:, row, groups, 0, 0]
            new = Packed.of(*in_sectors(k, v, first, sectors, self.size, inv_freq)).narrowed()
            rows.append(self.rows[row].then(new) if self.rows else new)
        self.rows = rows

    def before(self, position: int) -> list[Packed]:
        """The sectors that end before it, and the one that it is in."""
        return [x.first(self._begun(position)) for x in self.rows]

    def with_marks(self, new: Tensor | None) -> Tensor | None:
        """Take in these, and give all."""
        if new is None:
            return None
        if self._marks is None:
            self._marks = Buffer(new, sides=1)
        self._marks.append(new)
        return self._marks.held[0]

    def marks_then(self, length: int, new: Tensor | None) -> Tensor | None:
        if new is None or self._marks is None:
            return new
        return torch.cat([self._marks.held[0, :, :length], new], dim=1)

    def crop(self, count: int, firsts: list[int]) -> None:
        """`firsts` are the positions at which the recent keys now begin."""
        if self._marks is not None:
            self._marks.cut_last(count)
        self.rows = [x.first(self._begun(at)) for x, at in zip(self.rows, firsts, strict=False)]

    def select(self, rows: Tensor) -> None:
        if self._marks is not None:
            self._marks.select(rows)
        self.rows = self.rows and [self.rows[row] for row in rows.tolist()]

    def _begun(self, position: int) -> int:
        return max(0, -(-position // self.size))
