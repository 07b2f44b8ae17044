"""A call's stretches as sweeps: the numbers that a kernel needs of each.

Only a calibration keeps the near and the far softmax apart. Within a sweep and a lap, the keys that
a query sees are one interval of positions.
"""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.geometry.positions import Positions
from tam.attention.geometry.problem import Problem, StoredKeys
from tam.attention.geometry.ring import ENDLESS
from tam.attention.geometry.rotary import turn
from tam.attention.geometry.stretches import Stretch


class Source(IntEnum):
    OWN = 0
    ANCHORS = 1  # of `Distant`
    FAR = 2


class Sweep(NamedTuple):
    source: Source
    positions: range  # of the keys that belong to it
    low: int  # the least offset i − j
    high: int  # the greatest offset, after the gear
    gear: int
    lead: int  # c − ⌊c/G⌋
    window: int | None  # on a ring. On a line it is part of `low` and `high`
    laps: bool  # some keys lie outside the first lap, and that makes a difference
    far: bool  # a calibration corrects it

    @staticmethod
    def of(stretch: Stretch, is_calibrated: bool) -> "Sweep":
        ring, low, high, window = stretch.ring, stretch.nearest, stretch.furthest, None
        if ring.wrap and 0 <= ring.window < ring.period // 2:
            window = ring.window
        elif not ring.wrap and ring.window >= 0:
            low, high = max(low, -ring.window), min(high, ring.window)
        furthest = min(high, ring.place(max(last for _, last in stretch.query_at.bounds())))
        outside = furthest >= ring.period or (low < 0 and stretch.n_queries > 1)
        matter = stretch.inv_freq is not None or stretch.strength != 0 or window is not None
        stored = Source.FAR if stretch.is_far else Source.ANCHORS
        return Sweep(
            stored if stretch.is_stored else Source.OWN, stretch.members, low, high, ring.gear,
            ring.place(0), window, ring.wrap and outside and matter,
            stretch.is_far and is_calibrated,
        )  # fmt: skip


class Plan(NamedTuple):
    problem: Problem
    sweeps: list[Sweep]
    stored: dict[Source, StoredKeys]
    at: dict[Source, Positions]  # of each source's keys

    @staticmethod
    def of(problem: Problem, stretches: list[Stretch]) -> "Plan":
        sweeps = [Sweep.of(stretch, problem.correction is not None) for stretch in stretches]
        by_source = {sweep.source: x for sweep, x in zip(sweeps, stretches, strict=True)}
        stored = {source: StoredKeys(x.k, x.v, x.mask) for source, x in by_source.items() if source}
        return Plan(problem, sweeps, stored, {source: x.key_at for source, x in by_source.items()})

    @property
    def listed(self) -> Tensor | None:
        """The own keys' positions, where they are not consecutive."""
        return self.at[Source.OWN].listed

    def twisted(self) -> "Plan":
        if (twist := self.problem.twist) is None:
            return self
        stored = {s: x._replace(k=turn(x.k, twist[:, None, None])) for s, x in self.stored.items()}
        return self._replace(problem=self.problem.twisted(), stored=stored)

    def without_inputs(self) -> "Plan":
        """To keep for backward. Only autograd may hold q, k and v, or checkpoints free nothing."""
        gone = torch.empty(0)
        return self._replace(problem=replace(self.problem, q=gone, k=gone, v=gone, correction=None))

    def keys(self, sweep: Sweep) -> StoredKeys:
        own = StoredKeys(self.problem.k, self.problem.v, self.problem.mask)
        return self.stored.get(sweep.source, own)

    def positions(self) -> Tensor:
        """(B or 1, Nk), on the device: those of the own keys."""
        device, own = self.problem.q.device, self.at[Source.OWN]
        if own.listed is not None:
            return own.listed.to(device, non_blocking=True)
        starts = torch.tensor(own.starts).to(device, non_blocking=True)
        return starts[:, None] + torch.arange(own.size, device=device)

    def lines(self) -> Tensor:
        """(B or 1, ·), on the CPU: a `Line` for the queries and for each sweep; then `listed`.

        These numbers change from call to call. As arguments they would make Triton compile again
        whenever one of them became a multiple of 16.
        """
        table = torch.tensor([self._lines(row) for row in range(len(self.at[Source.OWN].starts))])
        return (table if self.listed is None else torch.cat([table, self.listed], dim=1)).int()

    def _lines(self, row: int) -> list[int]:
        def line(at: Positions, wanted: range, column: int = 0) -> list[int]:
            first, count = at.starts[row] + column, at.size - column
            if at.listed is None:
                return [first, count, max(first, wanted.start), min(first + count, wanted.stop) - 1]
            entry = 4 * (1 + len(self.sweeps)) + column
            return [entry, count, wanted.start, min(wanted.stop - 1, int(at.listed.max()))]

        own = self.at[Source.OWN]
        lines = line(own, range(ENDLESS), own.size - self.problem.n_queries)
        return lines + [
            x for sweep in self.sweeps for x in line(self.at[sweep.source], sweep.positions)
        ]
