"""The gear, anchors and calibration on PyTorch's fused kernels. Shapes: see `tam.platters`.

Each tile of queries meets its near keys and its far keys in a few blocks, which are merged by
log-sum-exp (LSE). A block's bias is built when it is needed, in backward too, and never kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tam.attention.calibration import far_share
from tam.attention.gear import Block, KeySet, far_keys, near_keys
from tam.backends import fused
from tam.backends.merge import NO_KEYS
from tam.backends.problem import Problem

TILE = {"cpu": 256, "cuda": 1024}  # queries, at depth 1


@torch.compiler.disable
def attend(problem: Problem) -> Tensor:
    groups = _reading_far(problem)
    near, far = near_keys(problem), far_keys(problem, groups)
    size = max(32, TILE[problem.q.device.type] // problem.depth)
    tiles = []
    for start in range(0, problem.n_queries, size):
        rows = slice(start, start + size)
        near_out, near_lse = _over(near, rows)
        far_out, far_lse = torch.zeros_like(near_out), torch.full_like(near_lse, NO_KEYS)
        far_out[:, groups], far_lse[:, groups] = _over(far, rows)
        share = far_share(near_lse, far_lse, problem.correction)
        tiles.append(torch.lerp(near_out, far_out, share[..., None]).to(problem.q.dtype))
    return torch.cat(tiles, dim=-2)


def _reading_far(problem: Problem) -> Tensor | slice:
    """The groups whose far keys count, or could come to count through a gradient."""
    reach = problem.correction and problem.correction.reach
    if reach is None or (reach.requires_grad and torch.is_grad_enabled()) or reach.all():
        return slice(None)
    return reach.nonzero()[:, 0]


def _over(sets: list[KeySet], rows: slice) -> tuple[Tensor, Tensor]:
    """The output and LSE of these queries over these keys."""
    problem, q = sets[0].problem, sets[0].q[..., rows, :]
    parts = [_block(problem, block) for keys in sets if q.numel() for block in keys.blocks(rows)]
    if not parts:
        out = (q * 0).to(problem.score_dtype)
        return out, out.new_full(q.shape[:-1], NO_KEYS)
    outputs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    return (outputs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0)


def _block(problem: Problem, block: Block) -> tuple[Tensor, Tensor]:
    k, v = block.keys.k.flatten(2, 4), block.keys.v.flatten(2, 4)  # (B, G, D·K, W)
    bias = partial(_for_all_platters, problem, block.bias)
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
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, build_bias: Callable[[], Tensor], scale: float
    ) -> tuple[Tensor, Tensor]:
        bias = build_bias()
        out, lse = fused.forward(q, k, v, bias, scale)
        blind = bias[:, None, :1].amax(-1).isneginf()
        out = out.masked_fill(blind[..., None], 0)
        ctx.save_for_backward(q, k, v, out, lse.masked_fill(blind, torch.inf))
        ctx.build_bias, ctx.scale = build_bias, scale
        return out, lse.masked_fill(blind, NO_KEYS)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        # A score's gradient is weight · (grad · value − grad · out + lse_grad). The kernel lacks
        # the last term, and reads `out` for the middle one alone, so `out` can carry both. In a
        # merge lse_grad is linear in grad, which keeps the quotient bounded.
        wide = grad.double()
        along = lse_grad[..., None] / wide.square().sum(-1, keepdim=True).clamp(min=1e-300)
        out = (out - along * wide).to(out.dtype)
        with torch.autocast(q.device.type, enabled=False):
            grads = fused.backward(grad, q, k, v, out, lse, ctx.build_bias(), ctx.scale)
        return *grads, None, None
