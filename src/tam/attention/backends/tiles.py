"""Forward and backward over a `Tiling`. Shapes: see `platters.py`.

A query's blocks are merged by log-sum-exp. Backward makes the same calls with the merged output,
and so needs to keep no bias.
"""

from typing import Any

import torch
from torch import Tensor

from tam.attention.backends import fused
from tam.attention.backends.merge import for_backward, merge_two
from tam.attention.backends.tiling import Tiling
from tam.attention.geometry import Ring
from tam.attention.problem import Problem


def attend(problem: Problem) -> Tensor:
    ring = [int(field) for field in problem.ring]
    out, _ = _attend(
        problem.q, problem.k, problem.v, problem.mask, problem.inv_freq,
        ring, problem.strength, problem.scale,
    )  # fmt: skip
    return out


def _tile(x: Tensor, queries: slice) -> Tensor:
    """These queries of (B, G, D, R, Nq, …), last first, as (B, G, D·R, T, …)."""
    return x[:, :, :, :, queries].flip(4).flatten(2, 3).contiguous()


def _put(x: Tensor, queries: slice, tile: Tensor) -> None:
    x[:, :, :, :, queries] = tile.flip(3).unflatten(2, x.shape[2:4])


def _rows(tile: Tensor, rows: slice) -> Tensor:
    return tile.narrow(3, rows.start, rows.stop - rows.start)  # cheaper than indexing


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    tiling = Tiling(problem)
    out = problem.q.new_empty(problem.q.shape)
    lse = problem.q.new_empty(problem.q.shape[:-1], dtype=problem.score_dtype)
    for queries, blocks in tiling:
        q = _tile(problem.q, queries)
        tile_out = torch.zeros_like(q, dtype=lse.dtype)
        tile_lse = lse.new_full(q.shape[:-1], -torch.inf)
        for rows, columns, shift, bias, alone in blocks:
            k, v = tiling.k[:, :, columns], tiling.v[:, :, columns]
            part = fused.forward(problem.advance(_rows(q, rows), shift), k, v, bias, problem.scale)
            if problem.mask is not None or (tiling.has_holes and not alone):
                blind = bias[:, None, :1].amax(-1).isneginf()  # the same for every platter
                part = (
                    part[0].masked_fill(blind[..., None], 0),
                    part[1].masked_fill(blind, -torch.inf),
                )
            if not alone:
                part = merge_two((_rows(tile_out, rows), _rows(tile_lse, rows)), part)
            for whole, piece in zip((tile_out, tile_lse), part, strict=True):
                _rows(whole, rows).copy_(piece)
        _put(out, queries, tile_out)
        _put(lse, queries, tile_lse)
    return out, lse


def backward(
    problem: Problem, grad: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    tiling, lse = Tiling(problem), for_backward(lse)
    dq = problem.q.new_empty(problem.q.shape)
    dk, dv = (torch.zeros_like(x, dtype=problem.score_dtype) for x in (tiling.k, tiling.v))
    for queries, blocks in tiling:
        tile = [_tile(x, queries) for x in (grad, problem.q, out, lse)]
        tile_dq = torch.zeros_like(tile[1], dtype=problem.score_dtype)
        for rows, columns, shift, bias, _ in blocks:
            k, v = tiling.k[:, :, columns], tiling.v[:, :, columns]
            rows_grad, q, rows_out, rows_lse = (_rows(x, rows) for x in tile)
            part_dq, part_dk, part_dv = fused.backward(
                rows_grad, problem.advance(q, shift), k, v, rows_out, rows_lse, bias, problem.scale
            )
            _rows(tile_dq, rows).add_(problem.advance(part_dq, -shift))
            dk[:, :, columns] += part_dk
            dv[:, :, columns] += part_dv
        _put(dq, queries, tile_dq)
    dk, dv = (
        dq.new_empty(problem.k.shape).copy_(
            x.unflatten(2, (-1, problem.depth)).transpose(2, 3)[:, :, :, None]
        )
        for x in (dk, dv)
    )
    return dq, dk, dv


# Both passes are custom operators, so that torch.compile sees one node and does not unroll the
# tiles. An operator takes only tensors and numbers, hence the flat arguments.


@torch.library.custom_op("tam::tiles", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, inv_freq: Tensor | None,
    ring: list[int], strength: float, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return forward(Problem(q, k, v, Ring._make(ring), strength, scale, mask, inv_freq))


@torch.library.custom_op("tam::tiles_backward", mutates_args=())
def _attend_backward(
    grad: Tensor, out: Tensor, lse: Tensor,
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, inv_freq: Tensor | None,
    ring: list[int], strength: float, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    problem = Problem(q, k, v, Ring._make(ring), strength, scale, mask, inv_freq)
    with torch.autocast(q.device.type, enabled=False):
        return backward(problem, grad, out, lse)


@_attend.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    score_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=score_dtype)


@_attend_backward.register_fake
def _(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.numbers = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, _lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(grad, *ctx.saved_tensors, *ctx.numbers), *[None] * 5


_attend.register_autograd(_differentiate, setup_context=_save)
