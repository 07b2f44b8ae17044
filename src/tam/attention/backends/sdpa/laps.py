"""Any stretch, on PyTorch's fused kernels.

Each tile of queries meets each lap in one call, and those are merged by log-sum-exp (LSE). A call's
bias is built when it is needed, in backward too, and never kept.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tam.attention.backends.lse import carrying
from tam.attention.backends.sdpa import kernel
from tam.attention.geometry.stretches import Lap, Stretch
from tam.attention.merge import NO_KEYS, Attended, end_to_end, merged, unattended

TILE = {"cpu": 256, "cuda": 1024}  # queries, at depth 1
TILES_PER_STRIP = 4  # the kernel is fastest on many queries and no bias


def attend(stretch: Stretch) -> Attended:
    size = max(32, TILE[stretch.q.device.type] // stretch.depth)
    strips = _tiles(slice(0, stretch.n_queries), TILES_PER_STRIP * size)
    return end_to_end([_strip(stretch, rows, size) for rows in strips])


def _strip(stretch: Stretch, rows: slice, size: int) -> Attended:
    """In one piece over the keys that all its queries see, and tile by tile over the rest."""
    count, parts = stretch.seen_by_all(rows), []
    if count < stretch.n_keys:
        rest = stretch.cut(slice(count, None))
        tiles = [
            merged([_call(rest, lap) for lap in rest.laps(x)] or [unattended(rest.q[..., x, :])])
            for x in _tiles(rows, size)
        ]
        parts.append(end_to_end(tiles))
    if count:
        plain = stretch.cut(slice(0, count))
        parts += [_call(plain, lap, biased=False) for lap in plain.laps(rows)]
    return merged(parts)


def _tiles(rows: slice, size: int) -> list[slice]:
    """At most `size` queries each, and about equally many."""
    length = rows.stop - rows.start
    count = -(-length // size)
    return [
        slice(*ends)
        for ends in pairwise(rows.start + n * length // count for n in range(count + 1))
    ]


def _call(stretch: Stretch, lap: Lap, biased: bool = True) -> Attended:
    k, v = (x[..., lap.columns, :].flatten(2, 4) for x in (stretch.k, stretch.v))  # (B, G, D·K, W)
    bias = partial(_for_all_platters, stretch, lap.bias) if biased else lambda: None
    out, lse = _WithLSE.apply(lap.q.flatten(2, 3), k, v, bias, stretch.scale)
    return Attended(out.unflatten(2, lap.q.shape[2:4]), lse.unflatten(2, lap.q.shape[2:4]))


def _for_all_platters(stretch: Stretch, along_ring: Callable[[], Tensor]) -> Tensor:
    """(B or 1, D·R, T, D·K)"""
    bias, repeats = along_ring()[:, None], stretch.q.shape[3]
    if stretch.depth == 1:
        return bias.expand(-1, repeats, -1, -1)
    across = stretch.platter_bias().repeat_interleave(repeats, dim=0)
    return (bias[:, :, :, None] + across[:, None, :, None]).flatten(-2)


class _WithLSE(torch.autograd.Function):
    """The fused kernel, with a gradient for its LSE as well as for its output."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        build_bias: Callable[[], Tensor | None],
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        bias = build_bias()
        out, lse = kernel.forward(q, k, v, bias, scale)
        blind = lse.new_zeros((), dtype=torch.bool)
        if bias is not None:
            blind = bias[:, None, :1].amax(-1).isneginf()
            if not blind.is_cpu or blind.any():  # asking would stall a GPU
                out = out.masked_fill(blind[..., None], 0)
        ctx.save_for_backward(q, k, v, out, lse.masked_fill(blind, torch.inf))
        ctx.build_bias, ctx.scale = build_bias, scale
        return out, lse.masked_fill(blind, NO_KEYS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        out = carrying(out, grad, lse_grad)
        with torch.autocast(q.device.type, enabled=False):
            grads = kernel.backward(grad, q, k, v, out, lse, ctx.build_bias(), ctx.scale)
        return *grads, None, None
