"""One layer's KV cache, which keeps only what a later query can see.

    anchors   every head            in their geared rotation
    far       heads that read far   in their geared rotation; with sectors, unturned and packed
    recent    every head            as they came

A key is turned once, as it leaves the collar. Without gear, anchors or calibration, all keys are
recent, and only a window on a line lets any go. So are those of a row within `exact_length`. A
column counts tokens from the start of the batch, and a position from a row's first real token.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tam.attention.cache.buffer import Buffer
from tam.attention.cache.sectors import SectorStore
from tam.attention.config import TorusConfig
from tam.attention.geometry.problem import Distant, Problem, StoredKeys
from tam.attention.geometry.ring import Ring
from tam.attention.geometry.rotary import to_gear
from tam.support.errors import TamError


class Past(Protocol):
    """The keys and values of the tokens before a call's."""

    @property
    def length(self) -> int: ...

    @property
    def join(self) -> Callable[[Problem], Problem]:
        """The problem over all keys, from one over the new keys whose mask covers them all."""


class _Earlier(NamedTuple):
    length: int
    join: Callable[[Problem], Problem]


def is_worth_bounding(config: TorusConfig) -> bool:
    """Whether a `KVCache` saves memory or time over a list of all keys as they came."""
    return config.counts_from_start or Ring.of(config, causal=True).horizon is not None


class KVCache:
    """The keys and values that one layer has read.

    Args:
        rereadable: Keep every head's keys, so that `before` can go back to any position.

    Attributes:
        length: Tokens read.
        keeps_all: While this is set no key leaves the collar, so `crop` can undo what is read.
    """

    def __init__(self, config: TorusConfig, rereadable: bool = False) -> None:
        self._config, self._ring = config, Ring.of(config, causal=True)
        self._horizon = None if rereadable else self._ring.horizon
        self._rereadable = rereadable
        self.length, self.keeps_all = 0, False
        self._buffers: dict[str, Buffer] = {}
        self._sectors = SectorStore(config.sector_size)
        self._starts = torch.zeros(0, dtype=torch.long)

    @property
    def nbytes(self) -> int:
        """As allocated, spare room included."""
        return self._sectors.nbytes + sum(buffer.nbytes for buffer in self._buffers.values())

    def join(self, problem: Problem) -> Problem:
        """Take in the problem's keys, and give it the earlier ones."""
        self._check(problem)
        if not self.length:
            self._begin(problem)
        self._find_starts(problem)
        recent = self._buffers["recent"]
        edge = self._edge
        recent.append(problem.k, problem.v)
        self.length += problem.n_keys

        (k, v), mask, positions = recent.held, problem.mask, problem.key_positions
        joined = replace(
            problem,
            k=k,
            v=v,
            mask=None if mask is None else mask[..., edge:],
            key_positions=None if positions is None else positions[:, edge:],
            distant=self._distant(mask) if edge and self._config.counts_from_start else None,
            marks=self._sectors.with_marks(problem.marks),
        )
        if self._ring.exact_length and not edge and positions is None and mask is not None:
            joined.starts = (-self._starts).tolist()  # in a packed row, this mask may not tell
        if not self.keeps_all and positions is None:
            self._let_go()
        return joined

    def before(self, length: int) -> Past:
        """The first tokens of an unpadded text. What follows them may need gradients, and is not
        kept. Only its collar is copied: autograd would keep any copy, in every layer."""
        return _Earlier(length, partial(self._join_at, length))

    def _join_at(self, length: int, problem: Problem) -> Problem:
        if not length:
            return problem
        is_split, horizon = self._config.counts_from_start, self._ring.horizon
        reach = self._needed_after(length) if is_split or horizon is None else horizon
        edge, distant = max(0, length - reach), None
        k, v = torch.cat(
            [self._as_they_came(edge, length), torch.stack([problem.k, problem.v])], -2
        )
        if is_split and edge:
            anchors, far = (self._buffers[name].held[..., :edge, :] for name in ("anchors", "far"))
            distant = Distant(torch.tensor([edge]), StoredKeys(*anchors), StoredKeys(*far))
            distant = distant._replace(packed=self._sectors.before(edge))
        marks = self._sectors.marks_then(length, problem.marks)
        return replace(problem, k=k, v=v, distant=distant, marks=marks)

    def geared_keys(self) -> Tensor:
        """All of a rereadable text, (B, G, D, 1, N, W)."""
        positions = torch.arange(self._edge, self.length)[None]
        recent = self._geared(self._buffers["recent"].held[0], positions)
        return torch.cat([self._buffers["far"].held[0], recent], dim=-2)

    def check_crop(self, count: int) -> None:
        if count < self.length and self._missing_after(count) and not self._holds_all:
            raise TamError(
                f"The bounded cache cannot crop {count} tokens: it has let go of keys that the "
                "next token would need. Call its activate_past_recording() before reading what "
                "you may undo, or give the model a DynamicCache."
            )

    def crop(self, count: int) -> None:
        """Forget the last `count` tokens."""
        self.check_crop(count)
        if count >= self.length:
            self.length, self._buffers = 0, {}
            self._sectors = SectorStore(self._config.sector_size)
            return
        if missing := self._missing_after(count):
            k, v = self._as_they_came(self._edge - missing, self.length)
            self._buffers["far"].cut_last(missing)
            self._buffers["recent"] = Buffer(k)
            self._buffers["recent"].append(k, v)
        self._buffers["recent"].cut_last(count)
        self.length -= count
        self._sectors.crop(count, (self._edge - self._starts).tolist())
        self._starts = self._starts.clamp(max=self.length)
        self._let_go()

    def _missing_after(self, count: int) -> int:
        """Keys that have left the recent ones, and that would be among them again."""
        needed = count + self._needed_after(self.length - count) - len(self._buffers["recent"])
        return min(self._edge, max(0, needed))

    @property
    def _holds_all(self) -> bool:
        return len(self._buffers["far"]) == self._edge and isinstance(self._groups, slice)

    def _as_they_came(self, start: int, stop: int) -> Tensor:
        """The keys and values of these columns, stacked. The far ones must hold all heads."""
        edge = self._edge
        k, v = self._buffers["far"].held[..., start:stop, :]
        positions = start + torch.arange(k.shape[-2]) - self._starts[:, None]
        recent = self._buffers["recent"].held[..., max(0, start - edge) : max(0, stop - edge), :]
        return torch.cat([torch.stack([self._geared(k, positions, back=True), v]), recent], dim=-2)

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder the rows of the batch, as beam search does."""
        if self.length:
            for buffer in self._buffers.values():
                buffer.select(rows)
            self._sectors.select(rows)
            self._starts = self._starts[rows.cpu()]

    @property
    def batch_size(self) -> int:
        return len(self._starts) if self.length else 0

    @property
    def _edge(self) -> int:
        """The column of the first recent key."""
        return self.length - len(self._buffers["recent"])

    def _needed_after(self, length: int) -> int:
        """So many of the last keys must be there for every head, for the token after `length`."""
        if not self._config.counts_from_start:
            return length if self._horizon is None else self._horizon
        rows = (length - start for start in self._starts.tolist())
        return max(0, self._ring.collar - 1, *(n for n in rows if n < self._ring.exact_length))

    def _check(self, problem: Problem) -> None:
        if problem.k.requires_grad or problem.v.requires_grad:
            raise TamError(
                "The bounded cache keeps no gradients. Read under torch.no_grad(), or without it."
            )
        if problem.ring != self._ring:
            raise TamError("This cache was made for other settings. Read the text into a new one.")
        if self.length and len(problem.k) != self.batch_size:
            raise TamError(
                f"The cache holds a batch of {self.batch_size}, and this one has {len(problem.k)}."
            )

    def _begin(self, problem: Problem) -> None:
        k = problem.k[..., :0, :]
        groups = slice(None) if self._rereadable else problem.groups_reading_far()
        self._buffers = {"recent": Buffer(k), "anchors": Buffer(k), "far": Buffer(k[:, groups])}
        self._groups, self._inv_freq = groups, problem.inv_freq
        self._starts = torch.zeros(len(k), dtype=torch.long)

    def _find_starts(self, problem: Problem) -> None:
        """Each row's first real column, or the next one while a row has had only padding."""
        waiting = self._starts == self.length
        if problem.mask is not None and waiting.any():
            seen = problem.mask[..., self.length :].any(1)
            self._starts = self._starts + waiting * (~seen).cumprod(-1).sum(-1).cpu()

    def _distant(self, mask: Tensor | None) -> Distant:
        anchors, far = (StoredKeys(*self._buffers[name].held) for name in ("anchors", "far"))
        edge, starts = self._edge, self._starts
        if mask is not None:
            columns = (starts[:, None, None] + torch.arange(anchors.n_keys)).clamp(max=edge)
            of_anchors = mask.take_along_dim(columns.to(mask.device), dim=-1)
            anchors = anchors._replace(mask=of_anchors)
            far = far._replace(mask=mask[..., edge - far.n_keys : edge])
        start = edge - (starts if starts.any() else starts[:1])
        groups = self._groups if isinstance(self._groups, Tensor) else None
        return Distant(start, anchors, far, groups, self._sectors.rows)

    def _let_go(self) -> None:
        recent, kept = self._buffers["recent"], self._needed_after(self.length)
        if len(recent) <= kept:
            return
        if self._config.counts_from_start:
            k, v = recent.held[..., : len(recent) - kept, :]
            positions = self._edge + torch.arange(k.shape[-2]) - self._starts[:, None]
            self._store_anchors(k, v, positions)
            if self._rereadable or not self._ring.sectors:
                self._store_far(k, v, positions)
            if self._ring.sectors:
                firsts, leaving = positions[:, 0].tolist(), k.shape[-2]
                self._sectors.pack(recent.held, self._groups, firsts, leaving, self._inv_freq)
        recent.keep_last(kept)

    def _store_anchors(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        """Padding puts each row's anchors in other columns, so they are kept by position."""
        slots = torch.arange(self._ring.anchors)
        columns = slots - positions[:, :1]
        arriving = (columns >= 0) & (columns < k.shape[-2])
        if not arriving.any():
            return
        index = columns.clamp(0, k.shape[-2] - 1).to(k.device)[:, None, None, None, :, None]
        k, v = (x.take_along_dim(index, dim=-2) for x in (k, v))
        both, earlier = torch.stack([self._geared(k, slots[None]), v]), self._buffers["anchors"]
        both = both.where(arriving.to(k.device).view(index.shape), earlier.held if earlier else 0)
        self._buffers["anchors"] = Buffer(k)
        self._buffers["anchors"].append(*both)

    def _store_far(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        far, horizon = self._buffers["far"], self._horizon
        room = self.length if horizon is None else max(0, horizon - max(0, self._ring.collar - 1))
        first = max(0, k.shape[-2] - room)
        k, v = (x[..., first:, :][:, self._groups] for x in (k, v))
        far.append(self._geared(k, positions[:, first:]), v)
        far.keep_last(room)

    def _geared(self, k: Tensor, positions: Tensor, back: bool = False) -> Tensor:
        if self._ring.gear == 1 or self._inv_freq is None:
            return k
        return to_gear(k, positions[:, None, None, None], self._ring.gear, self._inv_freq, back)
