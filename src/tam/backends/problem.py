"""One call of the operation, in the form that every backend takes. Shapes: see `tam.platters`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tam.geometry import Ring, Span, platter_bias
from tam.positions import turn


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
