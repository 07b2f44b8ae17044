"""The keys of one new token, cut into stretches that are views. Shapes: see `platters.py`."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.gear import to_gear
from tam.attention.geometry import Ring
from tam.attention.problem import Problem, Stored

TURNED_AT_ONCE = 2**19  # numbers


class Stretch(NamedTuple):
    """Consecutive keys, and the offsets at which the query meets them."""

    keys: Stored
    starts: list[int]  # by row, or one for all: the first key's position
    places: list[int]  # likewise: the query's. A key's offset is this less ⌊position / gear⌋
    ring: Ring  # with the gear and the window that hold for these keys

    def of_row(self, row: int) -> "Stretch":
        k, v, mask = self.keys
        rows = slice(row, row + 1)
        keys = Stored(k[rows], v[rows], mask if mask is None or len(mask) == 1 else mask[rows])
        return Stretch(keys, self.starts[rows], self.places[rows], self.ring)


def near_and_far(
    problem: Problem, groups: Tensor | slice
) -> tuple[list[int], list[Stretch], Iterator[Stretch]]:
    """The query's position in each row, its near keys, and the far keys of these groups."""
    ring, distant, mask = problem.ring, problem.distant, problem.mask
    if distant is not None:
        starts = distant.start.tolist()
    else:
        starts = [0] if mask is None else (-mask[:, 0].byte().argmax(-1)).tolist()
    positions = [start + problem.n_keys - 1 for start in starts]
    places = [i // ring.gear + ring.collar - ring.collar // ring.gear for i in positions]
    edge = max(0, problem.n_keys - ring.collar)
    own = Stretch(Stored(problem.k, problem.v, mask), starts, places, ring)

    ungeared = own._replace(places=positions, ring=ring._replace(gear=1))
    collar = columns_of(ungeared, edge, problem.n_keys)
    if 0 <= ring.window < ring.collar:  # it hides none of the anchors
        near = [_anchors_of(collar), _others_of(collar)]
    else:
        near = [_between(collar, 0, None)]
    beyond = columns_of(own, 0, edge)
    near += _in_gear(_anchors_of(beyond), problem.inv_freq)
    far = _in_gear(_of_groups(_others_of(beyond), groups), problem.inv_freq)
    if distant is not None:
        slots = Stretch(distant.anchors, [0] * len(starts), places, ring._replace(window=-1))
        near.append(_between(slots, 0, starts))
        stored = Stretch(distant.far, [j - distant.far.n_keys for j in starts], places, ring)
        held = groups if distant.groups is None else slice(None)
        far = chain(far, [_of_groups(_others_of(stored), held)])
    return positions, near, far


def columns_of(stretch: Stretch, start: int, stop: int) -> Stretch:
    k, v, mask = stretch.keys
    columns = slice(start, max(start, stop))
    mask = None if mask is None else mask[..., columns]
    keys = Stored(k[..., columns, :], v[..., columns, :], mask)
    return stretch._replace(keys=keys, starts=[j + start for j in stretch.starts])


def _between(stretch: Stretch, low: int, high: list[int] | None) -> Stretch:
    """The keys from position `low` to before `high`, which is by row. A mask evens out the rows."""
    count = stretch.keys.n_keys
    lows = [min(max(0, low - j), count) for j in stretch.starts]
    highs = [count] * len(lows)
    if high is not None:
        highs = [min(max(0, h - j), count) for h, j in zip(high, stretch.starts, strict=True)]
    stretch = columns_of(stretch, min(lows), max(highs))
    if len(set(lows)) == len(set(highs)) == 1 or not stretch.keys.n_keys:
        return stretch
    device, mask = stretch.keys.k.device, stretch.keys.mask
    columns = torch.arange(min(lows), max(highs), device=device)
    first, stop = torch.tensor([lows, highs], device=device)[..., None, None]
    inside = (columns >= first) & (columns < stop)
    mask = inside if mask is None else inside & mask
    return stretch._replace(keys=stretch.keys._replace(mask=mask))


def _anchors_of(stretch: Stretch) -> Stretch:
    anchors = _between(stretch, 0, [stretch.ring.anchors] * len(stretch.starts))
    return anchors._replace(ring=stretch.ring._replace(window=-1))


def _others_of(stretch: Stretch) -> Stretch:
    return _between(stretch, stretch.ring.anchors, None)


def _of_groups(stretch: Stretch, groups: Tensor | slice) -> Stretch:
    k, v, mask = stretch.keys
    return stretch._replace(keys=Stored(k[:, groups], v[:, groups], mask))


def _in_gear(stretch: Stretch, inv_freq: Tensor | None) -> Iterator[Stretch]:
    """Turned to their geared positions, in pieces that a CPU reads before they leave its cache."""
    k, gear, count = stretch.keys.k, stretch.ring.gear, stretch.keys.n_keys
    if gear == 1 or inv_freq is None or not k.numel():
        yield stretch
        return
    size = max(256, count * TURNED_AT_ONCE // k.numel()) if k.is_cpu else count
    for start in range(0, count, size):
        piece = columns_of(stretch, start, start + size)
        starts = torch.tensor(piece.starts).view(-1, 1, 1, 1, 1)
        positions = starts + torch.arange(piece.keys.n_keys)
        turned = to_gear(piece.keys.k, positions, gear, inv_freq)
        yield piece._replace(keys=piece.keys._replace(k=turned))
