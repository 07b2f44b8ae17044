"""A problem as a few sweeps, in each of which one form of the queries meets one set of keys.

    keys                          query                softmax
    within the collar             as it came           near
    anchors beyond the collar     in gear              near
    all others                    in gear, corrected   far

Only a calibration keeps the two softmaxes apart. Within a sweep and a lap, the keys that a query
sees are one interval of positions. Shapes: see `platters.py`.
"""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.gear import own_positions
from tam.attention.problem import Problem, Stored

ENDLESS = 2**30  # beyond every position, yet safe to add to one in int32


class Source(IntEnum):
    OWN = 0
    ANCHORS = 1  # of `Distant`
    FAR = 2


class Sweep(NamedTuple):
    source: Source
    positions: range  # of the keys that belong to it
    low: int  # the least offset i − j
    high: int  # the greatest offset, after the gear
    gear: int = 1
    lead: int = 0  # c − ⌊c/G⌋
    window: int | None = None  # on a ring. On a line it is part of `low` and `high`
    laps: bool = False  # some keys lie outside the first lap, and that makes a difference
    far: bool = False  # a calibration corrects it


class Plan(NamedTuple):
    problem: Problem
    sweeps: list[Sweep]
    starts: list[int]  # by row, or one for all: the position of the first own key
    listed: Tensor | None  # (B or 1, Nk), on the CPU: own positions that need not be consecutive

    @staticmethod
    def of(problem: Problem) -> "Plan":
        listed, starts = None if problem.key_positions is None else own_positions(problem), [0]
        if problem.distant is not None:
            starts = problem.distant.start.tolist()
        elif problem.is_geared and problem.mask is not None and listed is None:
            starts = own_positions(problem)[:, 0].tolist()
        last = max(starts) + problem.n_keys - 1 if listed is None else int(listed.max())
        return Plan(problem, _sweeps(problem, last), starts, listed)

    def without_inputs(self) -> "Plan":
        """To keep for backward. Only autograd may hold q, k and v, or checkpoints free nothing."""
        gone = torch.empty(0)
        return self._replace(problem=replace(self.problem, q=gone, k=gone, v=gone, correction=None))

    def keys(self, sweep: Sweep) -> Stored:
        problem = self.problem
        if sweep.source == Source.OWN:
            return Stored(problem.k, problem.v, problem.mask)
        assert problem.distant is not None
        return problem.distant.anchors if sweep.source == Source.ANCHORS else problem.distant.far

    def positions(self) -> Tensor:
        """(B or 1, Nk), on the device: those of the own keys."""
        device = self.problem.q.device
        if self.listed is not None:
            return self.listed.to(device, non_blocking=True)
        starts = torch.tensor(self.starts).to(device, non_blocking=True)
        return starts[:, None] + torch.arange(self.problem.n_keys, device=device)

    def lines(self) -> Tensor:
        """(B or 1, ·), on the CPU: a `Line` for the queries and for each sweep; then `listed`.

        These numbers change from call to call. As arguments they would make Triton compile again
        whenever one of them became a multiple of 16.
        """
        table = torch.tensor([self._lines(start) for start in self.starts])
        if self.listed is not None:
            rows = max(len(table), len(self.listed))
            table = torch.cat([table.expand(rows, -1), self.listed.expand(rows, -1)], dim=1)
        return table.int()

    def _lines(self, start: int) -> list[int]:
        n_queries, n_keys = self.problem.n_queries, self.problem.n_keys

        def consecutive(first: int, count: int, wanted: range) -> list[int]:
            return [first, count, max(first, wanted.start), min(first + count, wanted.stop) - 1]

        def own(column: int, wanted: range) -> list[int]:
            if self.listed is None:
                return consecutive(start + column, n_keys - column, wanted)
            entry, last = 4 * (1 + len(self.sweeps)) + column, int(self.listed.max())
            return [entry, n_keys - column, wanted.start, min(wanted.stop - 1, last)]

        lines = own(n_keys - n_queries, range(ENDLESS))
        for sweep in self.sweeps:
            count, wanted = self.keys(sweep).n_keys, sweep.positions
            if sweep.source == Source.OWN:
                lines += own(0, wanted)
            elif sweep.source == Source.ANCHORS:
                lines += consecutive(0, count, wanted[: max(0, start)])
            else:
                lines += consecutive(start - count, count, wanted)
        return lines


def _sweeps(problem: Problem, last: int) -> list[Sweep]:
    """Near sweeps first. `last` is the greatest position."""
    ring, distant, calibrated = problem.ring, problem.distant, problem.correction is not None
    everything = range(ENDLESS)
    if not problem.is_geared:
        whole = Sweep(Source.OWN, everything, 0 if ring.causal else -ENDLESS, ENDLESS)
        return [_on_ring(problem, _windowed(problem, whole), last)]

    anchors, others = everything[: ring.anchors], everything[ring.anchors :]
    gear, windowed = min(ring.gear, ENDLESS), ring.window >= 0
    collar = Sweep(Source.OWN, everything, 0, ring.collar - 1)
    beyond = Sweep(
        Source.OWN, everything, ring.collar, ENDLESS, gear, ring.collar - ring.collar // gear
    )
    far = _windowed(problem, beyond._replace(positions=others, far=calibrated))
    # A cache keeps just the collar among the own keys. A gradient needs its sweep even if empty.
    reaches = (
        problem.n_keys > ring.collar or problem.key_positions is not None or problem.needs_grad
    )

    sweeps = [collar]
    if windowed:
        sweeps = [collar._replace(positions=x) for x in (anchors, others)]
        sweeps[1] = _windowed(problem, sweeps[1])
    if distant is not None and distant.anchors.n_keys:
        sweeps.append(beyond._replace(source=Source.ANCHORS, positions=anchors))
    if reaches:
        sweeps += [beyond._replace(positions=anchors), far] if windowed or calibrated else [beyond]
    if distant is not None and distant.far.k.numel():
        sweeps.append(far._replace(source=Source.FAR))
    return [_on_ring(problem, sweep, last) for sweep in sweeps if sweep.positions]


def _windowed(problem: Problem, sweep: Sweep) -> Sweep:
    ring = problem.ring
    if ring.window < 0 or (ring.wrap and ring.window >= ring.period // 2):
        return sweep
    if ring.wrap:
        return sweep._replace(window=ring.window)
    return sweep._replace(low=max(sweep.low, -ring.window), high=min(sweep.high, ring.window))


def _on_ring(problem: Problem, sweep: Sweep, last: int) -> Sweep:
    ring, furthest = problem.ring, min(sweep.high, last // sweep.gear + sweep.lead)
    outside = furthest >= ring.period or (sweep.low < 0 and problem.n_queries > 1)
    matter = problem.inv_freq is not None or problem.strength != 0 or sweep.window is not None
    return sweep._replace(laps=ring.wrap and outside and matter)
