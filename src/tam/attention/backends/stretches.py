"""The keys of one new token, cut into stretches that are views. Shapes: see `platters.py`."""

from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.gear import to_gear
from tam.attention.geometry import Ring
from tam.attention.problem import Problem, Stored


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
) -> tuple[list[int], list[Stretch], list[Stretch]]:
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

    collar = columns_of(own, edge, problem.n_keys)._replace(
        places=positions, ring=ring._replace(gear=1)
    )
    if 0 <= ring.window < ring.period:
        near = [_anchors_of(collar), _others_of(collar)]
    else:
        near = [_between(collar, 0, None)]
    beyond = _in_gear(columns_of(own, 0, edge), problem.inv_freq)
    near.append(_anchors_of(beyond))
    far = [_of_groups(_others_of(beyond), groups)]
    if distant is not None:
        slots = Stretch(distant.anchors, [0] * len(starts), places, ring._replace(window=-1))
        near.append(_between(slots, 0, starts))
        stored = Stretch(distant.far, [j - distant.far.n_keys for j in starts], places, ring)
        far.append(
            _of_groups(_others_of(stored), groups if distant.groups is None else slice(None))
        )
    return positions, near, far


def columns_of(stretch: Stretch, start: int, stop: int) -> Stretch:
    k, v, mask = stretch.keys
    columns = slice(start, max(start, stop))
    keys = Stored(
        k[..., columns, :], v[..., columns, :], None if mask is None else mask[..., columns]
    )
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
    return stretch._replace(
        keys=stretch.keys._replace(mask=inside if mask is None else inside & mask)
    )


def _anchors_of(stretch: Stretch) -> Stretch:
    anchors = _between(stretch, 0, [stretch.ring.anchors] * len(stretch.starts))
    return anchors._replace(ring=stretch.ring._replace(window=-1))


def _others_of(stretch: Stretch) -> Stretch:
    return _between(stretch, stretch.ring.anchors, None)


def _of_groups(stretch: Stretch, groups: Tensor | slice) -> Stretch:
    k, v, mask = stretch.keys
    return stretch._replace(keys=Stored(k[:, groups], v[:, groups], mask))


def _in_gear(stretch: Stretch, inv_freq: Tensor | None) -> Stretch:
    keys, gear = stretch.keys, stretch.ring.gear
    if gear == 1 or inv_freq is None or not keys.n_keys:
        return stretch
    positions = torch.tensor(stretch.starts).view(-1, 1, 1, 1, 1) + torch.arange(keys.n_keys)
    return stretch._replace(keys=keys._replace(k=to_gear(keys.k, positions, gear, inv_freq)))
