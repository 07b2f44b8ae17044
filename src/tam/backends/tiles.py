"""Queries in tiles, each given only the keys that it can see. Shapes: see `tam.platters`.

Keys lie token by token, with a token's D platters side by side, so a stretch of tokens is a view.
A tile meets each span of offsets (a lap, or an arc of a ring window) in one kernel call, and the
calls are merged by log-sum-exp. Backward makes the same calls, and keeps no bias.

The bias depends on i − j alone. With a tile's queries in reverse order it depends on row + column,
so every tile's bias is an overlapping view of one table with O(N · D²) entries.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tam.backends import fused
from tam.backends.merge import for_backward, merge_two
from tam.backends.problem import Problem
from tam.geometry import Ring, Span


class Block(NamedTuple):
    """What one kernel call needs besides the tile's queries."""

    columns: slice  # of the interleaved keys
    shift: int
    bias: Tensor  # (B or 1, D·R, T, columns)


def attend(problem: Problem) -> Tensor:
    ring = [int(field) for field in problem.ring]
    out, _ = _attend(
        problem.q, problem.k, problem.v, problem.mask, problem.inv_freq,
        ring, problem.strength, problem.scale,
    )  # fmt: skip
    return out


def tile_size(problem: Problem) -> int:
    """Tokens per tile. A tile wastes about half its length in keys at each end of a span."""
    reach = max(span.last - span.first + 1 for span in problem.spans())
    sets = problem.depth * problem.q.shape[3]
    if problem.q.is_cuda:  # launches cost more than waste; the bias is built, so bound its size
        batch = 1 if problem.mask is None else len(problem.mask)
        affordable = 2**26 // (batch * sets * problem.depth * max(reach, 1024))
        return max(64, min(1024, affordable // 64 * 64))
    if reach >= 1024:
        return 256 if sets == 1 else 64
    return 64 if sets == 1 else 32


class Tiling:
    """The kernel calls of one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.size = min(tile_size(problem), problem.n_queries)
        self.spans = problem.spans(gap=self.size)
        self.tables = [self._table(span) for span in self.spans]
        self.k, self.v = (
            x[:, :, :, 0].transpose(2, 3).flatten(2, 3).contiguous() for x in (problem.k, problem.v)
        )  # (B, G, Nk·D, W)

    def __iter__(self) -> Iterator[tuple[Tensor, Iterator[Block]]]:
        """Each tile's query indices, last first, and its blocks."""
        n = self.problem.n_queries
        backwards = torch.arange(n - 1, -1, -1, device=self.k.device)
        for start in range(0, n, self.size):
            stop = min(start + self.size, n)
            yield backwards[n - stop : n - start], self._blocks(slice(start, stop))

    def _table(self, span: Span) -> Tensor:
        """(D·R, offsets·D): the bias by query platter, falling offset and key platter."""
        problem, margin = self.problem, self.size - 1
        d = torch.arange(span.last + margin, span.first - margin - 1, -1, device=problem.q.device)
        by_offset = problem.ring.bias(d, span, problem.strength, problem.score_dtype)
        by_platter = problem.platter_bias().repeat_interleave(problem.q.shape[3], dim=0)
        table = (by_offset[:, None] + by_platter[:, None, :]).flatten(1)
        return table if table.is_cpu else table.to(problem.q.dtype)

    def _blocks(self, rows: slice) -> Iterator[Block]:
        problem, depth = self.problem, self.problem.depth
        queries = problem.positions(rows)
        for span, table in zip(self.spans, self.tables, strict=True):
            if not (keys := span.keys(queries, problem.n_keys)):
                continue
            corner = span.last + self.size - 1 - (queries[-1] - keys.start)
            bias = table.as_strided(
                (1, len(table), len(queries), len(keys) * depth),
                (0, table.stride(0), depth, 1),
                corner * depth,
            )
            if problem.mask is not None:
                allowed = problem.mask[:, rows, keys.start : keys.stop].flip(1)
                if depth > 1:
                    allowed = allowed.repeat_interleave(depth, dim=-1)
                if not (allowed.is_cpu and allowed.all()):  # asking would stall a GPU
                    bias = bias.expand(len(allowed), -1, -1, -1).contiguous()
                    bias = bias.masked_fill(~allowed[:, None], -torch.inf)
            yield Block(slice(keys.start * depth, keys.stop * depth), span.shift, bias)


def _tile(x: Tensor, index: Tensor) -> Tensor:
    """These queries of (B, G, D, R, Nq, …), as (B, G, D·R, T, …)."""
    return x.index_select(4, index).flatten(2, 3)


def _put(x: Tensor, index: Tensor, tile: Tensor) -> None:
    x.index_copy_(4, index, tile.unflatten(2, x.shape[2:4]).to(x.dtype))


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    tiling = Tiling(problem)
    out = problem.q.new_empty(problem.q.shape)
    lse = problem.q.new_empty(problem.q.shape[:-1], dtype=problem.score_dtype)
    may_be_blind = problem.mask is not None or len(tiling.spans) > 1
    for index, blocks in tiling:
        q, merged = _tile(problem.q, index), None
        for columns, shift, bias in blocks:
            k, v = tiling.k[:, :, columns], tiling.v[:, :, columns]
            part, part_lse = fused.forward(problem.advance(q, shift), k, v, bias, problem.scale)
            if may_be_blind:
                blind = bias[:, None, :1].amax(-1).isneginf()  # the same for every platter
                part = part.masked_fill(blind[..., None], 0)
                part_lse = part_lse.masked_fill(blind, -torch.inf)
            merged = (part, part_lse) if merged is None else merge_two(merged, (part, part_lse))
        assert merged is not None  # offset 0 is always in a span
        _put(out, index, merged[0])
        _put(lse, index, merged[1])
    return out, lse


def backward(
    problem: Problem, grad: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    tiling, lse = Tiling(problem), for_backward(lse)
    dq = problem.q.new_empty(problem.q.shape)
    dk, dv = (torch.zeros_like(x, dtype=problem.score_dtype) for x in (tiling.k, tiling.v))
    for index, blocks in tiling:
        tile_grad, q, tile_out, tile_lse = (_tile(x, index) for x in (grad, problem.q, out, lse))
        tile_dq = torch.zeros_like(q, dtype=problem.score_dtype)
        for columns, shift, bias in blocks:
            k, v = tiling.k[:, :, columns], tiling.v[:, :, columns]
            part_dq, part_dk, part_dv = fused.backward(
                tile_grad, problem.advance(q, shift), k, v, tile_out, tile_lse, bias, problem.scale
            )
            tile_dq += problem.advance(part_dq, -shift)
            dk[:, :, columns] += part_dk
            dv[:, :, columns] += part_dv
        _put(dq, index, tile_dq)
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
