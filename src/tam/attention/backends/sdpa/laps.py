"""Scoring a stretch that will be merged with others, on PyTorch's fused kernels.

Each tile of queries meets each lap in one call, and those are merged by log-sum-exp (LSE). A call's
bias is built when it is needed, in backward too, and never kept.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor

from tam.attention.backends import kernel
from tam.attention.geometry.stretches import UNLIMITED, Lap, Stretch
from tam.attention.merge import Attended, end_to_end, merged, unattended

TILE = {"cpu": 256, "cuda": 1024}  # queries, at depth 1
TILES_PER_STRIP = 4  # the kernel is fastest on many queries and no bias


def attend(stretch: Stretch) -> Attended:
    size = max(32, TILE[stretch.q.device.type] // stretch.depth)
    strips = _tiles(slice(0, stretch.n_queries), TILES_PER_STRIP * size)
    return end_to_end([_strip(stretch, rows, size) for rows in strips])


def _strip(stretch: Stretch, rows: slice, size: int) -> Attended:
    """Attend in one call to the keys that all these queries see, and tile by tile to the rest."""
    count, parts = _seen_by_all(stretch, rows), []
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
    """Cut the queries into tiles of about equal length, and of `size` at most."""
    length = rows.stop - rows.start
    count = -(-length // size)
    return [
        slice(*ends)
        for ends in pairwise(rows.start + n * length // count for n in range(count + 1))
    ]


def _seen_by_all(stretch: Stretch, rows: slice) -> int:
    """Count the first keys that all these queries see in one lap, with a bias of zero."""
    if stretch.strength or stretch.ring.window >= 0 or stretch.furthest < UNLIMITED:
        return 0
    first, last = stretch.members.start, stretch.members.stop - 1
    queries = stretch.query_at.cut(rows)
    seen = stretch.key_at.inside([(first, min(i - stretch.nearest, last)) for i in queries.starts])
    if stretch.mask is not None:
        seen = seen & stretch.mask[:, rows].all(1).cpu()
    return int(seen.all(0).cumprod(0).sum()) if len(stretch.spans()) == 1 else 0


def _call(stretch: Stretch, lap: Lap, biased: bool = True) -> Attended:
    k, v = (x[..., lap.columns, :].flatten(2, 4) for x in (stretch.k, stretch.v))  # (B, G, D·K, W)
    bias = partial(_for_all_platters, stretch, lap.bias) if biased else None
    out, lse = kernel.attend(lap.q.flatten(2, 3), k, v, bias, stretch.scale)
    return Attended(out.unflatten(2, lap.q.shape[2:4]), lse.unflatten(2, lap.q.shape[2:4]))


def _for_all_platters(stretch: Stretch, along_ring: Callable[[], Tensor]) -> kernel.Bias:
    """Add the penalty between platters, to get a bias (B or 1, D·R, T, D·K)."""
    bias = along_ring()[:, None]
    if stretch.depth == 1:
        return kernel.Bias.of(bias)
    across = stretch.platter_bias().repeat_interleave(stretch.q.shape[3], dim=0)
    return kernel.Bias.of((bias[:, :, :, None] + across[:, None, :, None]).flatten(-2))
