"""Far keys and values in blocks, quantised to 4 bits.

Block s of a row is the `sector_size` tokens from position s · `sector_size` on. Its keys have their
rotary positions taken off, so that the block can be shown at any offset. Each channel of a block
has its own range, which is cut into 16 levels. The range covers all of the block's tokens, even
those that a mask hides, so padding belongs at the ends of a text.

A batch's blocks are numbered by slot: block s of row b is in slot s · B + b.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.long.buffer import Buffer
from tam.attention.long.calibration import ALL, Heads
from tam.attention.rotary import move
from tam.support.devices import upload

STEPS = 15  # between the 16 levels
NEGLIGIBLE = 2**-8  # a smaller rounding error in a range is always accepted
BYTES_A_NUMBER = 0.5  # the ranges come on top


class Quantised(NamedTuple):
    """The keys and values of S blocks."""

    codes: Tensor  # (Hkv, S, size, E) bytes: a key's level in the low half, a value's in the high
    ranges: Tensor  # (Hkv, S, 4, E): the keys' lowest level and their step, then the values'

    @staticmethod
    def of(k: Tensor, v: Tensor) -> "Quantised":
        """Quantise keys and values (Hkv, S, size, E)."""
        (k_codes, *k_range), (v_codes, *v_range) = _levels(k), _levels(v)
        return Quantised(k_codes | v_codes << 4, torch.cat([*k_range, *v_range], dim=2))

    def restored(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, in `dtype` or float32, whichever is wider."""
        ranges = self.ranges.to(torch.promote_types(dtype, torch.float32))
        k_low, k_step, v_low, v_step = ranges.split(1, dim=2)
        return (
            torch.addcmul(k_low, self.codes & STEPS, k_step),
            torch.addcmul(v_low, self.codes >> 4, v_step),
        )


def _levels(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each number's level, and each channel's lowest level and step."""
    x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    low, high = x.amin(2, keepdim=True), x.amax(2, keepdim=True)
    step = (high - low) / STEPS
    # Ranges are rounded to float16, but it cannot place a channel that is large and nearly
    # constant, nor one beyond 65,504.
    half_low, half_step = low.half().to(x.dtype), step.half().to(x.dtype)
    fits = ((half_low - low).abs() <= (step / 2).clamp(min=NEGLIGIBLE)) & half_step.isfinite()
    low, step = half_low.where(fits, low), half_step.where(fits, step)
    levels = (x - low).div_(step.clamp(min=1e-12)).round_().clamp_(0, STEPS)
    return levels.to(torch.uint8), low, step


def rounded(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return blocks as they would come out of a cache. Gradients pass straight through."""
    kept = Quantised.of(k, v).restored(k.dtype)
    if not (k.requires_grad or v.requires_grad):
        return kept
    return kept[0] + (k - k.detach()), kept[1] + (v - v.detach())


class Unquantised(NamedTuple):
    """Keys and values as the model made them, from which blocks are cut."""

    k: Tensor  # (B, Hkv, N, E)
    v: Tensor
    firsts: list[int]  # the position of each row's first key; a single entry stands for all rows
    inv_freq: Tensor | None

    def blocks(self, slots: Tensor, heads: Heads, size: int) -> tuple[Tensor, Tensor]:
        """Return keys and values (heads, slots, size, E), with no rotary position on the keys."""
        (batch, kv_heads, length, _), device = self.k.shape, self.k.device
        rows = (slots % batch)[:, None]
        positions = (slots // batch)[:, None] * size + torch.arange(size, device=device)
        firsts = upload(torch.tensor(self.firsts), device).expand(batch)
        columns = (positions - firsts[rows]).clamp(0, length - 1)  # a hidden block may lie outside
        head_numbers = torch.arange(kv_heads, device=device)[heads][:, None, None]
        k, v = (x[rows, head_numbers, columns] for x in (self.k, self.v))
        return move(k, -positions, self.inv_freq), v


class BlockStore:
    """The quantised blocks of one layer's cache. A block is added when its last token arrives.

    Attributes:
        heads: The KV heads that it holds.
        counts: The number of blocks in each row.
    """

    def __init__(self, k: Tensor, heads: Heads, size: int) -> None:
        self.heads, self.size, self.counts = heads, size, [0] * len(k)
        n_heads, width = k[:, heads, :0].shape[1], k.shape[-1]
        # Checking that a range fits float16 would wait for a GPU, so there all are float32.
        ranges = torch.float16 if k.is_cpu else torch.promote_types(k.dtype, torch.float32)
        self._codes = _holding(k.new_empty(n_heads, 0, size * width, dtype=torch.uint8))
        self._ranges = _holding(k.new_empty(n_heads, 0, 4 * width, dtype=ranges))

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._ranges.nbytes

    def update(self, recent: Unquantised) -> None:
        """Quantise and add the blocks that the recent keys have completed."""
        batch, _, length, _ = recent.k.shape
        firsts = recent.firsts * (batch // len(recent.firsts))
        counts = [max(0, first + length) // self.size for first in firsts]
        new = [s * batch + b for b in range(batch) for s in range(self.counts[b], counts[b])]
        if not new:
            return
        slots = upload(torch.tensor(new), recent.k.device)
        codes, ranges = Quantised.of(*recent.blocks(slots, self.heads, self.size))
        if self._ranges.held.dtype == torch.float16 and not ranges.equal(ranges.half().to(ranges)):
            self._ranges = _holding(self._ranges.held[0].to(ranges.dtype))
        for buffer, values in ((self._codes, codes), (self._ranges, ranges)):
            held = buffer.held[0]
            missing = max(0, max(counts) * batch - len(buffer))
            buffer.append(held.new_zeros(len(held), missing, held.shape[-1]))
            buffer.held[0].index_copy_(1, slots, values.flatten(2).to(held.dtype))
        self.counts = counts

    def read(self, slots: Tensor, heads: Heads, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the keys and the values (heads, slots, size, E) of these blocks."""
        parts = [buffer.take(slots)[0] for buffer in (self._codes, self._ranges)]
        codes, ranges = (x[heads if isinstance(self.heads, slice) else ALL] for x in parts)
        return Quantised(
            codes.unflatten(2, (self.size, -1)), ranges.unflatten(2, (4, -1))
        ).restored(dtype)

    def before(self, lengths: list[int]) -> "BlockStore":
        """Return a store that shares this one's memory, and ends at these lengths in tokens."""
        earlier = copy.copy(self)
        earlier.counts = [
            min(count, max(0, length) // self.size)
            for count, length in zip(self.counts, lengths, strict=True)
        ]
        return earlier

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder the rows of the batch."""
        batch = len(self.counts)
        slots = (torch.arange(len(self._codes) // batch)[:, None] * batch + rows).flatten()
        self._codes, self._ranges = (
            _holding(x.held[0].index_select(1, upload(slots, x.held.device)))
            for x in (self._codes, self._ranges)
        )
        self.counts = [self.counts[row] for row in rows.tolist()]


def _holding(contents: Tensor) -> Buffer:
    buffer = Buffer(contents, sides=1, least_spare=1)
    buffer.append(contents)
    return buffer
