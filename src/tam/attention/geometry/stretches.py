"""A call's keys as a few stretches, in each of which one rule gives every pair its offset.

Past the collar c, the ring turns G times slower than the text. A query at i meets a key at j at

    i − j                          if that is below c
    c + ⌊i/G⌋ − ⌊c/G⌋ − ⌊j/G⌋      otherwise

which is Self-Extend's map (Jin et al. 2024), and then wraps as any offset does. Both cases are a
place of the query's less a place of the key's. So keys are turned to their places once, and
queries once for each lap.

    near   the collar; and the anchors beyond it, which no window hides
    far    all other keys beyond it. A calibration corrects their scores
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.geometry.positions import Bounds, Positions
from tam.attention.geometry.problem import Groups, Operands, Problem, StoredKeys
from tam.attention.geometry.ring import ENDLESS, Span
from tam.attention.geometry.rotary import to_gear, turn

TURNED_AT_ONCE = 2**19  # numbers


class Lap(NamedTuple):
    """Queries and keys whose plain product, scaled and biased, is their score."""

    q: Tensor  # (B, G, D, R, T, W)
    columns: slice  # of the stretch's keys
    bias: Callable[[], Tensor]  # builds (B or 1, T, K): the penalty along the ring, or −∞


@dataclass(kw_only=True)
class Stretch(Operands):
    """Its `ring` has the gear and the window that hold for these keys."""

    query_at: Positions
    key_at: Positions
    members: range  # the positions of the keys that belong to it
    nearest: int  # the least i − j
    furthest: int = ENDLESS  # the greatest offset
    is_whole: bool = False  # it is a call's only one: offsets go by columns, and no LSE is needed
    is_far: bool = False
    is_stored: bool = False  # its keys come from a cache, which has turned them to their places

    @staticmethod
    def whole(x: Operands) -> "Stretch":
        key_at = Positions([0], x.n_keys)
        return Stretch(
            x.q, x.k, x.v, x.ring._replace(gear=1), x.strength, x.scale, x.mask, x.inv_freq,
            x.twist, x.dropout, x.cap,
            query_at=Positions([x.n_keys - x.n_queries], x.n_queries), key_at=key_at,
            members=range(ENDLESS), nearest=0 if x.ring.causal else -ENDLESS, is_whole=True,
        )  # fmt: skip

    def laps(self, rows: slice | None = None, gap: int = 0) -> Iterator[Lap]:
        """For these queries. Neighbours may share keys, but each pair is visible in one at most."""
        rows = slice(None) if rows is None else rows  # torch 2.11 cannot compile it as a default
        for span in self.spans(gap):
            columns = self.key_at.extent(self.met(rows, span))
            if columns.start < columns.stop:
                bias = partial(self._bias, rows, columns, span)
                yield Lap(self.turned_queries(rows, span.shift), columns, bias)

    def spans(self, gap: int = 0) -> list[Span]:
        """The visible offsets, by lap. Up to `gap` hidden ones between two do not part them."""
        last = max(0, *(high for _, high in self.query_at.bounds()))
        top = min(self.ring.place(last), self.furthest)
        spans = self.ring.spans(self.n_queries, top + 1, laps=self.inv_freq is not None, gap=gap)
        return [
            x._replace(first=max(x.first, self.nearest)) for x in spans if x.last >= self.nearest
        ]

    def met(self, rows: slice | None = None, span: Span | None = None) -> Bounds:
        """The positions of the keys that any of these queries meets, at these offsets or at all."""
        first, last, _ = span or (self.nearest, self.furthest, 0)
        rows = slice(None) if rows is None else rows
        place, gear, members = self.ring.place, self.ring.gear, self.members
        return [
            (
                max((place(low) - last) * gear, members.start),
                min((place(high) - first + 1) * gear - 1, high - self.nearest, members.stop - 1),
            )
            for low, high in self.query_at.cut(rows).bounds()
        ]

    def seen_by_all(self, rows: slice) -> int:
        """So many of the first keys meet all these queries in one lap, with a bias of zero."""
        if self.strength or self.ring.window >= 0 or self.furthest < ENDLESS:
            return 0
        first, stop = self.members.start, self.members.stop
        bounds = [
            (first, min(i - self.nearest, stop - 1)) for i, _ in self.query_at.cut(rows).bounds()
        ]
        seen = self.key_at.inside(bounds)
        if self.mask is not None:
            seen = seen & self.mask[:, rows].all(1).cpu()
        return int(seen.all(0).cumprod(0).sum()) if len(self.spans()) == 1 else 0

    def turned_queries(self, rows: slice, shift: int) -> Tensor:
        """These queries at the places from which they meet a lap's keys."""
        q = self.q[..., rows, :]
        if self.inv_freq is None or self.ring.gear == 1:
            return self.advance(q, shift)
        i = self.query_at.cut(rows).tensor()
        steps = (self.ring.place(i) - i + shift).to(self.inv_freq.device)
        return turn(q, steps[:, None, None, None, :, None] * self.inv_freq)

    def _bias(self, rows: slice, columns: slice, span: Span) -> Tensor:
        device, ring = self.q.device, self.ring
        i = self.query_at.cut(rows).tensor().to(device, torch.int32)[:, :, None]
        j = self.key_at.cut(columns).tensor().to(device, torch.int32)[:, None]
        # By offset, with a hidden entry at each end for all that lie outside the span.
        offsets = torch.arange(span.first - 1, span.last + 2, device=device)
        table = ring.bias(offsets, span, self.strength, self.score_dtype)
        entry = (ring.place(i) - (span.first - 1)) - j // ring.gear
        visible = (j >= self.members.start) & (j < self.members.stop)
        if ring.gear > 1:
            visible = visible & (j <= i - self.nearest)
        if self.mask is not None:
            visible = visible & self.mask[:, rows, columns]
        entry = entry.clamp_(0, len(table) - 1) * visible
        return table.index_select(0, entry.flatten()).view(entry.shape)

    def cut(self, columns: slice) -> "Stretch":
        k, v = self.k[..., columns, :], self.v[..., columns, :]
        mask = None if self.mask is None else self.mask[..., columns]
        return replace(self, k=k, v=v, mask=mask, key_at=self.key_at.cut(columns))

    def turned(self) -> "Stretch":
        """With its keys at their places, as a backend gets them."""
        if self.is_stored or self.ring.gear == 1 or self.inv_freq is None:
            return self
        at = self.key_at.tensor()[:, None, None, None]
        return replace(self, k=to_gear(self.k, at, self.ring.gear, self.inv_freq))

    def ready(self, groups: Groups) -> Iterator["Stretch"]:
        """Turned, and without the keys that no query meets or the groups that do not read them."""
        columns = self.key_at.extent(self.met())
        own = self if columns.stop - columns.start == self.n_keys else self.cut(columns)
        if self.is_far and isinstance(groups, Tensor):
            k, v = (x if x.shape[1] == len(groups) else x[:, groups] for x in (own.k, own.v))
            own = replace(own, q=own.q[:, groups], k=k, v=v)
        if not own.k.numel():
            return
        size = max(256, own.n_keys * TURNED_AT_ONCE // own.k.numel())
        if self.n_queries > 1 or self.is_stored or self.ring.gear == 1 or not self.k.is_cpu:
            yield own.turned()
        else:  # in pieces that a CPU reads before they leave its cache
            yield from (own.cut(slice(at, at + size)).turned() for at in range(0, own.n_keys, size))


def stretches_of(problem: Problem) -> list[Stretch]:
    """The near ones first. They are views, and some may turn out to hold no visible key."""
    whole = Stretch.whole(problem)
    if not problem.is_geared:
        return [whole]
    ring, distant, at = problem.ring, problem.distant, own_positions(problem)
    own = partial(
        replace, whole, is_whole=False, key_at=at, query_at=at.cut(slice(-problem.n_queries, None))
    )
    anchors, others = range(ring.anchors), range(ring.anchors, ENDLESS)
    geared = ring._replace(gear=min(ring.gear, ENDLESS))
    open_ring = geared._replace(window=-1)

    collar = own(ring=open_ring._replace(gear=1), furthest=ring.collar - 1)
    near = [collar] if ring.collar else []
    if 0 <= ring.window < ring.collar:
        near = [replace(collar, members=anchors), replace(collar, ring=whole.ring, members=others)]
    far = []
    anchored = partial(own, ring=open_ring, nearest=ring.collar, members=anchors)
    beyond = partial(
        own, ring=geared, nearest=ring.collar, members=others, q=problem.far_queries, is_far=True
    )
    if distant is not None:
        near.append(anchored(**_stored(*_filled(distant.anchors, at.starts, problem.n_queries))))
    # A cache keeps just the collar among the own keys. A gradient needs its stretch even if empty.
    if problem.n_keys > ring.collar or at.listed is not None or problem.needs_grad:
        if ring.window >= 0 or problem.correction is not None:
            near.append(anchored())
            far.append(beyond())
        else:
            far.append(beyond(members=range(ENDLESS)))
    if ring.sectors:  # `sectors.reading` makes a stretch for each few queries
        far = []
    elif distant is not None:
        far.append(beyond(**_stored(distant.far, [j - distant.far.n_keys for j in at.starts])))
    return [stretch for stretch in near + far if stretch.members and stretch.k.numel()]


def own_positions(problem: Problem) -> Positions:
    starts, listed = [0], None if problem.key_positions is None else problem.key_positions.cpu()
    if problem.distant is not None:
        starts = problem.distant.start.tolist()
    elif problem.starts is not None:
        starts = problem.starts
    elif problem.mask is not None and listed is None:
        starts = (-problem.mask.any(1).byte().argmax(-1)).tolist()
    if listed is not None:
        rows = max(len(listed), len(starts))
        starts, listed = starts * (rows // len(starts)), listed.expand(rows, -1)
    return Positions(starts, problem.n_keys, listed)


def _filled(slots: StoredKeys, starts: list[int], n_queries: int) -> tuple[StoredKeys, list[int]]:
    """The anchors that have left the collar. A mask evens out the rows."""
    count = max(0, min(slots.n_keys, max(starts)))
    mask = None if slots.mask is None else slots.mask[..., :count]
    if min(starts) < count:
        filled = (torch.arange(count) < torch.tensor(starts)[:, None, None]).to(slots.k.device)
        mask = filled.expand(-1, n_queries, -1) if mask is None else mask & filled
    return StoredKeys(slots.k[..., :count, :], slots.v[..., :count, :], mask), [0] * len(starts)


def _stored(keys: StoredKeys, starts: list[int]) -> dict:
    return {**keys._asdict(), "key_at": Positions(starts, keys.n_keys), "is_stored": True}
