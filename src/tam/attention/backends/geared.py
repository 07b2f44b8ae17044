"""The gear, anchors and calibration on PyTorch's fused kernels. Shapes: see `platters.py`.

Each tile of queries meets its near keys and its far keys in a few blocks, which are merged by
log-sum-exp (LSE). A block's bias is built when it is needed, in backward too, and never kept.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tam.attention.backends import fused
from tam.attention.backends.merge import NO_KEYS, carrying
from tam.attention.calibration import far_share
from tam.attention.gear import Block, KeySet, key_sets
from tam.attention.problem import Problem

Part = tuple[Tensor, Tensor]  # the output and the LSE over some keys

TILE = {"cpu": 256, "cuda": 1024}  # queries, at depth 1
TILES_PER_STRIP = 4  # the kernel is fastest on many queries and no bias


@torch.compiler.disable
def attend(problem: Problem) -> Tensor:
    groups = problem.groups_reading_far()
    near, far = key_sets(problem, groups)
    strips = [
        joined(problem, groups, over(near, rows), over(far, rows)) for rows in strips_of(problem)
    ]
    return torch.cat(strips, dim=-2)


def joined(problem: Problem, groups: Tensor | slice, near: Part, far: Part) -> Tensor:
    """The output, from that over the near keys and that of `groups` over the far keys."""
    (near_out, near_lse), (far_out, far_lse) = near, far
    if isinstance(groups, Tensor):
        far_out = torch.zeros_like(near_out).index_copy(1, groups, far_out)
        far_lse = torch.full_like(near_lse, NO_KEYS).index_copy(1, groups, far_lse)
    share = far_share(near_lse, far_lse, problem.correction)
    return torch.lerp(near_out, far_out, share[..., None]).to(problem.q.dtype)


def strips_of(problem: Problem) -> list[slice]:
    return _tiles(slice(0, problem.n_queries), TILES_PER_STRIP * _tile_size(problem))


def _tile_size(problem: Problem) -> int:
    return max(32, TILE[problem.q.device.type] // problem.depth)


def _tiles(rows: slice, size: int) -> list[slice]:
    """At most `size` queries each, and about equally many."""
    length = rows.stop - rows.start
    count = -(-length // size)
    return [
        slice(*ends)
        for ends in pairwise(rows.start + n * length // count for n in range(count + 1))
    ]


def over(sets: list[KeySet], rows: slice) -> Part:
    """Of a strip of queries over these keys: in one piece where it can be, else tile by tile."""
    problem, q = sets[0].problem, sets[0].q

    def parts(chosen: Sequence[KeySet], tile: slice, biased: bool) -> list[Part]:
        blocks = (block for keys in chosen if q.numel() for block in keys.blocks(tile))
        return [_block(problem, block, biased) for block in blocks]

    plain, others = zip(*(keys.split(rows) for keys in sets), strict=True)
    tiles = [
        merged(parts(others, t, True) or [blind_part(problem, q[..., t, :])])
        for t in _tiles(rows, _tile_size(problem))
    ]
    return merged([end_to_end(tiles), *parts(plain, rows, False)])


def end_to_end(parts: list[Part]) -> Part:
    """One part, from those of consecutive queries."""
    outputs, lses = zip(*parts, strict=True)
    return torch.cat(outputs, dim=-2), torch.cat(lses, dim=-1)


def blind_part(problem: Problem, q: Tensor) -> Part:
    out = (q * 0).to(problem.score_dtype)
    return out, out.new_full(q.shape[:-1], NO_KEYS)


def merged(parts: list[Part]) -> Part:
    out, lse = parts[0][0].to(parts[0][1].dtype), parts[0][1]
    for other, other_lse in parts[1:]:
        out = torch.lerp(out, other.to(out.dtype), torch.sigmoid(other_lse - lse)[..., None])
        lse = torch.logaddexp(lse, other_lse)
    return out, lse


def _block(problem: Problem, block: Block, biased: bool) -> Part:
    k, v = block.keys.k.flatten(2, 4), block.keys.v.flatten(2, 4)  # (B, G, D·K, W)
    bias = partial(_for_all_platters, problem, block.bias) if biased else lambda: None
    out, lse = _WithLSE.apply(block.q.flatten(2, 3), k, v, bias, problem.scale)
    return out.unflatten(2, block.q.shape[2:4]), lse.unflatten(2, block.q.shape[2:4])


def _for_all_platters(problem: Problem, along_ring: Callable[[], Tensor]) -> Tensor:
    """(B or 1, D·R, T, D·K)"""
    bias, repeats = along_ring()[:, None], problem.q.shape[3]
    if problem.depth == 1:
        return bias.expand(-1, repeats, -1, -1)
    across = problem.platter_bias().repeat_interleave(repeats, dim=0)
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
        out, lse = fused.forward(q, k, v, bias, scale)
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
            grads = fused.backward(grad, q, k, v, out, lse, ctx.build_bias(), ctx.scale)
        return *grads, None, None
