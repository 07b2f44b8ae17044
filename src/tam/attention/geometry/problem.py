"""One call of the operation: its tensors and its settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from tam.attention.geometry.ring import Ring
from tam.attention.geometry.rotary import turn

if TYPE_CHECKING:
    from tam.attention.sectors.packing import Packed

Change = Callable[[Tensor], Tensor]
Groups = Tensor | slice


@dataclass
class Operands:
    q: Tensor  # (B, G, D, R, Nq, W)
    k: Tensor  # (B, G, D, 1, Nk, W)
    v: Tensor  # (B, G, D, 1, Nk, W)
    ring: Ring
    strength: float  # λ
    scale: float
    mask: Tensor | None = None  # (B or 1, Nq, Nk)
    inv_freq: Tensor | None = None  # (r,)
    twist: Tensor | None = None  # (D, r), not yet applied to q and k
    dropout: float = 0.0
    cap: float | None = None  # a host's soft bound on scale · q · k

    @property
    def depth(self) -> int:
        return self.q.shape[2]

    @property
    def n_queries(self) -> int:
        return self.q.shape[-2]

    @property
    def n_keys(self) -> int:
        return self.k.shape[-2]

    @property
    def score_dtype(self) -> torch.dtype:
        """Float32 or better: Phi-2's scores overflow float16."""
        return torch.promote_types(self.q.dtype, torch.float32)

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in (self.q, self.k, self.v))

    def platter_bias(self) -> Tensor:
        """−λ · |p − p'| / D, of shape (D, D)."""
        platter = torch.arange(self.depth, dtype=self.score_dtype, device=self.q.device)
        return (platter[:, None] - platter).abs() * (-self.strength / self.depth)

    def advance(self, q: Tensor, shift: int) -> Tensor:
        """Queries moved on by `shift` positions, to meet the keys of another lap."""
        return q if shift == 0 or self.inv_freq is None else turn(q, shift * self.inv_freq)

    def twisted(self) -> Self:
        if self.twist is None:
            return self
        angles = self.twist[:, None, None, :]
        return replace(self, q=turn(self.q, angles), k=turn(self.k, angles), twist=None)

    def queries_by_key_platter(self) -> Tensor:
        """(B, G, D, D, R, Nq, W): one copy of the queries for each platter of keys, first.

        The twist is relative, so each copy can take all of it. Cached keys then stay as they are.
        """
        q = self.q[:, :, None]
        if self.twist is None:
            return q.expand(-1, -1, self.depth, -1, -1, -1, -1)
        return turn(q, (self.twist[None] - self.twist[:, None])[:, :, None, None, :])


class StoredKeys(NamedTuple):
    """Keys at consecutive positions, each already turned to its geared one, and their values."""

    k: Tensor  # (B, G, D, 1, K, W), with no twist
    v: Tensor
    mask: Tensor | None = None  # (B or 1, Nq, K)

    @property
    def n_keys(self) -> int:
        return self.k.shape[-2]


class Distant(NamedTuple):
    """Keys from before a call's own. They lie beyond every query's collar, and need no gradient."""

    start: Tensor  # (B or 1,), on the CPU: the position of the call's first key
    anchors: StoredKeys  # from position 0. Slots from `start` on do not count
    far: StoredKeys  # up to `start`. Any anchors and padding among them are to be passed over
    groups: Tensor | None = None  # the only groups that `far` holds, since no others read far
    packed: Sequence["Packed"] = ()  # with sectors, each row's first ones stand in for `far`


class Choice(NamedTuple):
    sectors: Tensor  # (B, Nq, count), on the CPU: those that each query reads
    mask: Tensor | None  # (B or 1, Nq, all keys), the distant ones included


class Correction(NamedTuple):
    """A calibration at work on one call's queries. See `modules/calibration.py`."""

    q: Tensor  # (B, H, Nq, E): these meet the far keys in place of the queries
    sharpness: Tensor  # (H,), α
    offset: Tensor  # (H,), β
    reach: Tensor  # (Hkv,)


@dataclass
class Problem(Operands):
    """The queries are the last of its keys."""

    key_positions: Tensor | None = None  # (B or 1, Nk). None: they count from the first real token
    starts: list[int] | None = None  # by row, the first key's position. None: as the mask shows
    distant: Distant | None = None
    correction: Correction | None = None
    marks: Tensor | None = None  # (B, all keys, ·), in the layer that votes
    choice: Choice | None = None

    @property
    def is_geared(self) -> bool:
        """True if a key's treatment depends on where it is, and not on its offset alone."""
        ring = self.ring
        return (
            (ring.gear > 1 and self.n_keys > ring.collar)
            or (ring.anchors > 0 and ring.window >= 0)
            or any(x is not None for x in (self.key_positions, self.distant, self.correction))
        )

    @property
    def far_queries(self) -> Tensor:
        """Those that meet the far keys, shaped like `q`."""
        return self.q if self.correction is None else self.correction.q.reshape_as(self.q)

    @property
    def needs_grad(self) -> bool:
        inputs = (self.q, self.k, self.v, *(self.correction or ()))
        return torch.is_grad_enabled() and any(x.requires_grad for x in inputs)

    def regrouped(self, change: Change) -> "Problem":
        """With `change` applied to the groups and platters of all queries, keys and values."""
        if (distant := self.distant) is not None:
            anchors, far = (StoredKeys(change(x.k), change(x.v), x.mask) for x in distant[1:3])
            distant = distant._replace(anchors=anchors, far=far)
        return replace(self, q=change(self.q), k=change(self.k), v=change(self.v), distant=distant)

    def groups_reading_far(self) -> Groups:
        """The groups whose far keys count, or could come to count through a gradient."""
        if self.distant is not None and self.distant.groups is not None:
            return self.distant.groups
        reach = self.correction and self.correction.reach
        if reach is None or (reach.requires_grad and torch.is_grad_enabled()) or reach.all():
            return slice(None)
        return reach.nonzero()[:, 0]
