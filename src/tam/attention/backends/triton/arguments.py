"""A plan in the form that kernels take.

A field in capitals is known when a kernel is compiled, and so is whether a field is None. A kernel
therefore holds no code for what a call does not use.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tam.attention.backends.triton.plan import Plan, Source, Sweep
from tam.attention.geometry.problem import Problem, StoredKeys


class View(NamedTuple):
    """A tensor (B, G, D, R, N, W) whose channels are adjacent, and its other strides."""

    data: Tensor
    batch: int
    group: int
    platter: int
    repeat: int
    token: int

    @staticmethod
    def of(x: Tensor) -> "View":
        x = x if x.stride(-1) == 1 else x.contiguous()
        return View(x, *_strides(x)[:-1])

    @staticmethod
    def empty_like(x: Tensor) -> "View":
        return View.of(torch.empty_like(x))


class Mask(NamedTuple):
    """A tensor (B or 1, ·, ·) and its strides."""

    data: Tensor
    batch: int
    row: int
    column: int

    @staticmethod
    def of(x: Tensor) -> "Mask":
        return Mask(x, *_strides(x))


class Channels(NamedTuple):
    """Tiles come in powers of two. Slabs of 64 and 16 make up a width of 80 with no waste."""

    WIDTH: tl.constexpr
    SLABS: tuple[tl.constexpr, ...]
    inv_freq: Tensor | None
    PLANES: tl.constexpr
    RUN: tl.constexpr  # this many adjacent channels have adjacent partners in their planes

    @staticmethod
    def of(width: int, inv_freq: Tensor | None) -> "Channels":
        first = max(16, 1 << (width.bit_length() - 1))
        rest = max(16, triton.next_power_of_2(width - first)) if width > first else 0
        slabs = [first, rest] if 0 < rest < first else [first + rest]
        planes = 0 if inv_freq is None else len(inv_freq)
        return Channels(
            tl.constexpr(width),
            tuple(map(tl.constexpr, slabs)),
            inv_freq.contiguous() if inv_freq is not None and planes else None,
            tl.constexpr(planes),
            tl.constexpr(math.gcd(planes, 8)),
        )


class Blend(NamedTuple):
    """What `merge.calibrated` takes."""

    sharpness: Tensor
    offset: Tensor
    reach: Tensor

    @staticmethod
    def of(problem: Problem) -> "Blend | None":
        return problem.correction and Blend(*(x.contiguous() for x in problem.correction[1:]))


class Dropout(NamedTuple):
    seed: Tensor
    rate: float
    boost: float


class CommonArguments(NamedTuple):
    """What all sweeps share."""

    channels: Channels
    groups: int
    depth: int
    repeats: int
    period: int
    collar: int
    WRAP: tl.constexpr
    scale: float
    strength: float | None
    lines: Tensor  # see `Plan.lines`
    lines_stride: int
    N_SWEEPS: tl.constexpr  # Triton 3.6 cannot take the length of a tuple that holds a None
    LISTED: tl.constexpr
    far_groups: Tensor | None  # None: all groups read far
    n_far_groups: int
    dropout: Dropout | None

    @staticmethod
    def of(plan: Plan) -> "CommonArguments":
        problem, groups = plan.problem, plan.problem.groups_reading_far()
        ring, device, rate = problem.ring, problem.q.device, problem.dropout
        lines = plan.lines().to(device, non_blocking=True)
        (n_groups, depth, repeats), dropout = problem.q.shape[1:4], None
        if rate:
            seed = torch.randint(2**62, (1,), device=device)
            dropout = Dropout(seed, float(rate), 1 / (1 - rate) if rate < 1 else 0.0)
        far_groups = groups.to(device).contiguous() if isinstance(groups, Tensor) else None
        return CommonArguments(
            Channels.of(problem.q.shape[-1], problem.inv_freq), n_groups, depth, repeats,
            ring.period, ring.collar, tl.constexpr(ring.wrap),
            float(problem.scale), float(problem.strength) or None,
            lines, _strides(lines)[0], tl.constexpr(len(plan.sweeps)),
            tl.constexpr(plan.listed is not None),
            far_groups, 0 if far_groups is None else len(far_groups), dropout,
        )  # fmt: skip


class SweepArguments(NamedTuple):
    """A `Sweep` with its tensors."""

    k: View
    v: View
    mask: Mask | None
    low: int
    high: int
    gear: int
    lead: int
    window: int | None
    LINE: tl.constexpr  # its place in `CommonArguments.lines`
    SOURCE: tl.constexpr
    QUERY: tl.constexpr  # which form of the queries it takes
    KEY: tl.constexpr  # which form of the own keys, or −1 for keys that are read as they lie
    FAR: tl.constexpr
    GEARED: tl.constexpr
    LAPS: tl.constexpr
    LISTED: tl.constexpr
    PACKED: tl.constexpr  # k and v hold only the groups that read far
    INTERIOR: tl.constexpr  # it is worth a loop of its own for the tiles that need no checks

    @staticmethod
    def of(
        plan: Plan, sweep: Sweep, keys: StoredKeys, query: int, key: int = -1
    ) -> "SweepArguments":
        (k, v, mask), distant, listed = keys, plan.problem.distant, plan.listed is not None
        known = (
            1 + plan.sweeps.index(sweep),
            int(sweep.source),
            query,
            key,
            int(sweep.far),
            sweep.gear > 1,
            sweep.laps,
            listed and sweep.source == Source.OWN,
            sweep.source == Source.FAR and distant is not None and distant.groups is not None,
            mask is None and not listed and sweep.positions.stop > plan.problem.ring.anchors,
        )
        return SweepArguments(
            View.of(k), View.of(v), None if mask is None else Mask.of(mask),
            sweep.low, sweep.high, sweep.gear, sweep.lead, sweep.window, *map(tl.constexpr, known),
        )  # fmt: skip


def _strides(x: Tensor) -> list[int]:
    """Zero along an axis of size 1, so that it broadcasts."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
