"""One call of the operation, in the form that every backend takes. Shapes: see `platters.py`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.geometry import Ring, Span, platter_bias
from tam.attention.positions import turn


class Distant(NamedTuple):
    """The first keys of a text, which lie beyond every query's collar and need no gradient."""

    k: Tensor  # (B, Hkv, N, E), each turned to its geared position
    v: Tensor


class Correction(NamedTuple):
    """A calibration at work on one call's queries. See `tam.attention.calibration`."""

    q: Tensor  # (B, H, Nq, E): these meet the far keys in place of the queries
    sharpness: Tensor  # (H,), α
    offset: Tensor  # (H,), β
    reach: Tensor  # (Hkv,)


@dataclass
class Problem:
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
    key_positions: Tensor | None = None  # (B or 1, Nk). None: they count from the first real token
    distant: Distant | None = None  # keys before those of k
    correction: Correction | None = None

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
    def depth(self) -> int:
        return self.q.shape[2]

    @property
    def n_queries(self) -> int:
        return self.q.shape[-2]

    @property
    def n_keys(self) -> int:
        return self.k.shape[-2]

    @property
    def n_distant(self) -> int:
        return 0 if self.distant is None else self.distant.k.shape[2]

    @property
    def score_dtype(self) -> torch.dtype:
        """Float32 or better: Phi-2's scores overflow float16."""
        return torch.promote_types(self.q.dtype, torch.float32)

    @property
    def needs_grad(self) -> bool:
        inputs = (self.q, self.k, self.v, *(self.correction or ()))
        return torch.is_grad_enabled() and any(x.requires_grad for x in inputs)

    def positions(self, rows: slice) -> range:
        """The positions of these queries among the keys."""
        return range(self.n_keys - self.n_queries, self.n_keys)[rows]

    def spans(self, gap: int = 0) -> list[Span]:
        laps = self.inv_freq is not None
        return self.ring.spans(self.n_queries, self.n_keys, laps=laps, gap=gap)

    def platter_bias(self) -> Tensor:
        return platter_bias(self.depth, self.strength, self.score_dtype, self.q.device)

    def advance(self, q: Tensor, shift: int) -> Tensor:
        """Queries moved on by `shift` positions, to meet the keys of another lap."""
        if shift == 0 or self.inv_freq is None:
            return q
        return turn(q, shift * self.inv_freq)

    def twisted(self) -> "Problem":
        """The same problem with the twist applied to q and k."""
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
