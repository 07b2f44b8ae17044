"""The gear: past the collar, the ring turns G times slower than the text.

A query at i meets a key at j at the offset

    i − j                          if that is below the collar c
    c + ⌊i/G⌋ − ⌊c/G⌋ − ⌊j/G⌋      otherwise

which is Self-Extend's map (Jin et al. 2024), and then wraps as any offset does. Both cases are a
place of the query's less a place of the key's. So a set of keys is turned to its places once, and
a tile of queries once for each lap. Shapes: see `platters.py`.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.geometry import Span
from tam.attention.positions import turn
from tam.attention.problem import Distant, Problem


class Keys(NamedTuple):
    k: Tensor  # (B, G, D, 1, K, W)
    v: Tensor
    positions: Tensor  # (B or 1, K), on the CPU
    mask: Tensor | None  # (B or 1, Nq, K)
    first: int  # the column of the first, among all keys
    turned: bool = False  # already at their geared positions

    def cut(self, columns: slice) -> "Keys":
        mask = None if self.mask is None else self.mask[..., columns]
        k, v = self.k[..., columns, :], self.v[..., columns, :]
        return Keys(k, v, self.positions[:, columns], mask, self.first + columns.start, self.turned)

    def of_groups(self, groups: Tensor | slice) -> "Keys":
        return self._replace(k=self.k[:, groups], v=self.v[:, groups])


class Block(NamedTuple):
    """Queries and keys whose plain product, scaled and biased, is their score."""

    q: Tensor  # (B, G, D, R, T, W)
    keys: Keys
    bias: partial[Tensor]  # builds (B or 1, T, K): the penalty along the ring, or −∞ if hidden


def to_gear(
    k: Tensor, positions: Tensor, gear: int, inv_freq: Tensor, back: bool = False
) -> Tensor:
    """Keys (…, K, W) turned from their `positions` (…, K) to their geared ones, or `back`."""
    steps = positions - positions // gear if back else positions // gear - positions
    return turn(k, steps.to(inv_freq.device)[..., None] * inv_freq)


def own_positions(problem: Problem) -> Tensor:
    """(B or 1, Nk), on the CPU. Left padding lies at negative positions."""
    if problem.key_positions is not None:
        return problem.key_positions.cpu()
    positions = torch.arange(problem.n_keys)[None]
    if problem.distant is not None:
        return positions + problem.distant.start[:, None]
    if problem.mask is None:
        return positions
    return positions - problem.mask.any(1).byte().argmax(-1, keepdim=True).cpu()


class KeySet:
    """The keys that are anchors, or those that are not, within the collar or beyond it."""

    def __init__(
        self, problem: Problem, q: Tensor, i: Tensor, keys: Keys, *, anchors: bool, geared: bool
    ) -> None:
        ring = problem.ring
        self.problem, self.q, self.i, self.anchors, self.geared = problem, q, i, anchors, geared
        self.ring = ring._replace(window=-1) if anchors else ring
        self.gear = ring.gear if geared else 1
        self.lead = ring.collar - ring.collar // self.gear

        furthest = max(0, int(i.max())) // self.gear + self.lead
        low, high = (ring.collar, furthest) if geared else (0, ring.collar - 1)
        spans = self.ring.spans(1, furthest + 1, laps=problem.inv_freq is not None)
        clipped = (Span(max(s.first, low), min(s.last, high), s.shift) for s in spans)
        self.spans = [span for span in clipped if span.first <= span.last]

        self.keys = keys.cut(_extent(self._may_meet(i, keys.positions) & bool(self.spans)))
        if self.gear > 1 and problem.inv_freq is not None and not keys.turned:
            j = self.keys.positions[:, None, None, None]
            self.keys = self.keys._replace(k=to_gear(self.keys.k, j, self.gear, problem.inv_freq))

    def blocks(self, rows: slice) -> Iterator[Block]:
        """For these queries, one block for each lap or arc that holds keys of this set."""
        i, j = self.i[:, rows], self.keys.positions
        place, candidates = i // self.gear + self.lead, self._may_meet(i, j)
        lowest, highest = (x - j // self.gear for x in place.aminmax(dim=1, keepdim=True))
        for span in self.spans:
            columns = _extent(candidates & (highest >= span.first) & (lowest <= span.last))
            if columns.start == columns.stop:
                continue
            keys = self.keys.cut(columns)
            yield Block(
                self.turned_queries(rows, span), keys, partial(self._bias, rows, keys, span)
            )

    def turned_queries(self, rows: slice, span: Span) -> Tensor:
        """These queries at the places from which they meet the span's keys."""
        q, i, inv_freq = self.q[..., rows, :], self.i[:, rows], self.problem.inv_freq
        if inv_freq is None or (self.gear == 1 and not span.shift):
            return q
        steps = (i // self.gear + self.lead - i + span.shift).to(inv_freq.device)
        return turn(q, steps[:, None, None, None, :, None] * inv_freq)

    def split(self, rows: slice) -> tuple["KeySet", "KeySet"]:
        """The first keys, which all these queries see with a bias of zero; and the others."""
        count = 0
        if self.geared and len(self.spans) == 1 and not self.problem.strength:
            j, mask = self.keys.positions, self.keys.mask
            seen = self.is_member(j) & (j <= self.i[:, rows].amin(1, True) - self.ring.collar)
            if mask is not None:
                seen = seen & mask[:, rows].all(1).cpu()
            count = int(seen.all(0).cumprod(0).sum()) if self.ring.window < 0 else 0
        plain, others = copy.copy(self), copy.copy(self)
        plain.keys, others.keys = self.keys.cut(slice(0, count)), self.keys.cut(slice(count, None))
        return plain, others

    def is_member(self, j: Tensor) -> Tensor:
        return (j >= 0) & ((j < self.ring.anchors) == self.anchors)

    def _may_meet(self, i: Tensor, j: Tensor) -> Tensor:
        """(B or 1, K): the keys that one of the queries at `i` could have in this set."""
        (first, last), collar = i.aminmax(dim=1, keepdim=True), self.ring.collar
        reached = j <= last - collar if self.geared else (j > first - collar) & (j <= last)
        return reached & self.is_member(j)

    def _bias(self, rows: slice, keys: Keys, span: Span) -> Tensor:
        problem, device = self.problem, self.q.device
        i, j = (x.to(device, torch.int32) for x in (self.i[:, rows, None], keys.positions[:, None]))
        # By offset, with a hidden entry at each end for all that lie outside the span.
        offsets = torch.arange(span.first - 1, span.last + 2, device=device)
        table = self.ring.bias(offsets, span, problem.strength, problem.score_dtype)
        entry = (i // self.gear + (self.lead - span.first + 1)) - j // self.gear
        visible = self.is_member(j)
        if self.geared:
            visible = visible & (j <= i - self.ring.collar)
        if keys.mask is not None:
            visible = visible & keys.mask[:, rows]
        entry = entry.clamp_(0, len(table) - 1) * visible
        return table.index_select(0, entry.flatten()).view(entry.shape)


def key_sets(
    problem: Problem, groups: Tensor | slice = slice(None)
) -> tuple[list[KeySet], list[KeySet]]:
    """The near keys, which are the collar and the anchors; and all others, of these groups."""
    own = Keys(problem.k, problem.v, own_positions(problem), problem.mask, problem.n_distant)
    i = own.positions[:, -problem.n_queries :]
    anchors, far = [own], [own.of_groups(groups)]
    if (distant := problem.distant) is not None:
        stored_anchors, stored_far = distant_keys(distant)
        anchors.append(stored_anchors)
        far.append(stored_far.of_groups(groups) if distant.groups is None else stored_far)

    of = partial(KeySet, problem, problem.q, i)
    near = [of(own, anchors=are_anchors, geared=False) for are_anchors in (True, False)]
    near += [of(keys, anchors=True, geared=True) for keys in anchors]
    q = problem.far_queries[:, groups]
    return near, [KeySet(problem, q, i, x, anchors=False, geared=True) for x in far]


def distant_keys(distant: Distant) -> tuple[Keys, Keys]:
    """The anchors, whose empty slots lie at position −1; and the far keys."""
    start, anchors, far = distant.start[:, None], distant.anchors, distant.far
    slots = torch.arange(anchors.n_keys)
    return (
        Keys(anchors.k, anchors.v, torch.where(slots < start, slots, -1), anchors.mask, 0, True),
        Keys(far.k, far.v, start + torch.arange(-far.n_keys, 0), far.mask, anchors.n_keys, True),
    )


def _extent(wanted: Tensor) -> slice:
    """The shortest stretch of columns that holds all that any row wants."""
    columns = wanted.any(0).nonzero()
    return slice(int(columns[0]), int(columns[-1]) + 1) if len(columns) else slice(0, 0)
