"""Sectors in 4 bits. Each channel of a sector has its own range: 5 bits a number at size 32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LEVELS = 15
NEGLIGIBLE = 2**-8  # the most that float16 moves a number below 16
BYTES_A_NUMBER = 0.5  # the ranges come on top


class Packed(NamedTuple):
    """Keys and values of S sectors, in one row of a batch. It is never changed in place."""

    codes: Tensor  # (G, S, size, W) bytes: a key's level in the low half, a value's in the high
    ranges: Tensor  # (G, S, 4, W): the keys' lowest level and step, then the values'

    @staticmethod
    def of(k: Tensor, v: Tensor) -> "Packed":
        """From keys and values (G, S, size, W)."""
        (k_codes, *k_range), (v_codes, *v_range) = _levels(k), _levels(v)
        return Packed(k_codes | v_codes << 4, _joined([*k_range, *v_range], 2))

    def narrowed(self) -> "Packed":
        """For keeping: with its ranges in float16, unless one of them needs float32."""
        half = self.ranges.half()
        return Packed(self.codes, half) if bool((half == self.ranges).all()) else self

    @property
    def n_sectors(self) -> int:
        return self.codes.shape[1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.ranges.nbytes

    def then(self, later: "Packed") -> "Packed":
        return Packed(*(_joined(pair, 1) for pair in zip(self, later, strict=True)))

    def first(self, count: int) -> "Packed":
        return Packed(self.codes[:, :count], self.ranges[:, :count])

    def taken(self, sectors: Tensor) -> "Packed":
        return Packed(*(x.index_select(1, sectors) for x in self))  # 20 times as fast as indexing

    def unpacked(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        exact = torch.promote_types(dtype, torch.float32)
        k_low, k_step, v_low, v_step = self.ranges.to(exact).split(1, dim=2)
        k = (self.codes & LEVELS).to(exact).mul_(k_step).add_(k_low)
        v = (self.codes >> 4).to(exact).mul_(v_step).add_(v_low)
        return k.to(dtype), v.to(dtype)


def rounded(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """As they would come out of a cache. A gradient passes as if nothing were rounded."""
    kept = Packed.of(k, v).unpacked(k.dtype)
    if not (k.requires_grad or v.requires_grad):
        return kept
    return kept[0] + (k - k.detach()), kept[1] + (v - v.detach())


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    with torch.autocast(parts[0].device.type, enabled=False):  # in bfloat16, it refuses float16
        return torch.cat(tuple(parts), dim)


def _levels(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    low, high = x.amin(2, keepdim=True), x.amax(2, keepdim=True)
    step = (high - low) / LEVELS
    half_low, half_step = low.half().to(x.dtype), step.half().to(x.dtype)
    # float16 cannot place a channel that is large and nearly constant, nor one beyond 65,504.
    fits = ((half_low - low).abs() <= (step / 2).clamp(min=NEGLIGIBLE)) & half_step.isfinite()
    low, step = half_low.where(fits, low), half_step.where(fits, step)
    levels = (x - low).div_(step.clamp(min=1e-12)).round_().clamp_(0, LEVELS)
    return levels.to(torch.uint8), low, step
