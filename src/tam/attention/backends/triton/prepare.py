"""Single passes before the main kernels, whose results many tiles use."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from tam.attention.backends.triton import tiles
from tam.attention.backends.triton.arguments import Channels, Mask, View

TOKENS = 32  # for each program
HEADS = 4  # for each program of the turn: they share its sines


class Turn(torch.autograd.Function):
    """Tokens (B, G, D, R, N, W) moved on by `steps` (B or 1, N) positions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: Tensor, channels: Channels) -> Tensor:
        ctx.steps, ctx.channels = steps, channels
        return _turned(x, steps, channels)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _turned(grad, -ctx.steps, ctx.channels), None, None


def _turned(x: Tensor, steps: Tensor, channels: Channels) -> Tensor:
    out, (batch, groups, depth, repeats, count, _) = View.empty_like(x), x.shape
    grid = (batch * triton.cdiv(count, TOKENS), triton.cdiv(groups * depth * repeats, HEADS))
    turn[grid](
        channels, View.of(x), out, steps, steps.stride(0) if len(steps) > 1 else 0, count,
        groups, depth, repeats, TOKENS, HEADS,
    )  # fmt: skip
    return out.data


@triton.jit(do_not_specialize=["steps_stride", "count"])
def turn(
    channels, x, out, steps, steps_stride, count, groups, depth, repeats,
    TOKENS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    per_row = (count + TOKENS - 1) // TOKENS
    batch = (tl.program_id(0) // per_row).to(tl.int64)
    every = tl.program_id(0) % per_row * TOKENS + tl.arange(0, TOKENS)
    tokens = tl.minimum(every, count - 1)
    rotation = tiles.rotation(channels, tl.load(steps + batch * steps_stride + tokens)[:, None])
    first, heads = tl.program_id(1) * HEADS, groups * depth * repeats
    for n in range(first, tl.minimum(first + HEADS, heads)):
        head = tiles.head_at(batch * heads + n, groups, depth, repeats)
        tile = tiles.load_turned(channels, tiles.addresses(x, head, tokens), rotation)
        tiles.store(channels, tiles.addresses(out, head, tokens), every < count, tile)


def mask_as_bits(mask: Tensor) -> Tensor:
    """A mask (B or 1, held, streamed) as int64 words of 64 streamed tokens each.

    A tile then loads one word for each held token. An axis that only repeats stays a view.
    """
    shape = (*mask.shape[:2], triton.cdiv(mask.shape[2], 64))
    for axis, kept in enumerate((1, 1, 64)):
        if not mask.stride(axis):
            mask = mask.narrow(axis, 0, min(kept, mask.shape[axis]))
    batch, rows, columns = mask.shape
    words = mask.new_empty(batch, rows, triton.cdiv(columns, 64), dtype=torch.int64)
    grid = (batch * triton.cdiv(rows, TOKENS) * words.shape[2],)
    pack[grid](Mask.of(mask), words, rows, columns, TOKENS)
    return words.expand(shape)


@triton.jit(do_not_specialize=["n_rows", "n_columns"])
def pack(mask, words, n_rows, n_columns, TOKENS: tl.constexpr):
    n_words, n_tiles = (n_columns + 63) // 64, (n_rows + TOKENS - 1) // TOKENS
    program = tl.program_id(0).to(tl.int64)
    batch, word = program // n_words // n_tiles, program % n_words
    rows = program // n_words % n_tiles * TOKENS + tl.arange(0, TOKENS)
    bit = tl.arange(0, 64)[None, :]
    at = mask.data + batch * mask.batch + rows[:, None] * mask.row + (word * 64 + bit) * mask.column
    visible = tl.load(at, (rows[:, None] < n_rows) & (word * 64 + bit < n_columns), False)
    packed = tl.sum(visible.to(tl.int64) << bit, 1)
    tl.store(words + (batch * n_rows + rows) * n_words + word, packed, rows < n_rows)
