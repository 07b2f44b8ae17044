"""Inside a kernel: which tiles to visit, and their scores.

A program holds one tile of queries and streams keys past it, or the reverse. It does so in legs,
one for each lap, each side of a window and each platter. In a leg every held token meets one
interval of positions, so only the tiles at the leg's edges need a check for each pair.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tam.attention.backends.triton.tiles import rotation
from tam.attention.geometry import stretches

ENDLESS = tl.constexpr(stretches.ENDLESS)
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are in bits, for the GPU's exp2
SCAN = tl.constexpr(512)


class Line(NamedTuple):
    """The queries, or a sweep's keys, in one row of the batch."""

    first: tl.tensor  # the first one's position
    count: tl.tensor
    lowest: tl.tensor  # the positions that count
    highest: tl.tensor
    listed: tl.tensor  # the address of all positions, where they are not consecutive


class Route(NamedTuple):
    """One leg, for a held tile."""

    shift: tl.tensor  # wrapped offset − offset
    low: tl.tensor  # (T,): each held token meets the positions from `low` to `high`
    high: tl.tensor
    start: tl.tensor  # the first streamed token
    before: tl.tensor  # tiles on the first edge
    interior: tl.tensor  # tiles that all held tokens meet whole
    edges: tl.tensor  # tiles on both edges


@triton.jit
def line_of(call, batch, INDEX: tl.constexpr):
    row = call.lines + batch * call.lines_stride
    entry = row + 4 * INDEX
    first = tl.load(entry)
    return Line(first, tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), row + first)


@triton.jit
def keys_of(call, sweep, head):
    """The sweep's line, which is empty for a group that skips it; and the group's index in k."""
    line, group = line_of(call, head.batch, sweep.LINE), head.group
    if sweep.FAR and call.far_groups is not None:
        slot = tl.full((), -1, tl.int64)
        for n in range(call.n_far_groups):
            slot = tl.where(tl.load(call.far_groups + n) == group, n, slot)
        highest = tl.where(slot < 0, -1, line.highest)
        line = Line(line.first, line.count, line.lowest, highest, line.listed)
        if sweep.PACKED:
            group = tl.maximum(slot, 0)
    return line, group


@triton.jit
def positions(line, tokens, LISTED: tl.constexpr):
    return tl.load(line.listed + tokens, tokens < line.count, -1) if LISTED else line.first + tokens


@triton.jit
def lap_of(call, offset):
    """Only bidirectional attention has negative offsets, and it has no collar."""
    length = call.period - call.collar
    back = tl.maximum(offset - call.collar, 0) // length
    return tl.where(offset >= 0, back, -((length - 1 - offset) // length))


@triton.jit
def arcs_between(call, sweep, i_low, i_high, j_low, j_high):
    """The first lap of these queries and keys, and the number of visible arcs from there on."""
    lap, count = 0, 1
    if sweep.LAPS:
        nearest = i_low // sweep.gear + sweep.lead - j_high // sweep.gear
        furthest = i_high // sweep.gear + sweep.lead - j_low // sweep.gear
        lap = lap_of(call, tl.maximum(nearest, sweep.low))
        count = tl.where(j_low <= j_high, lap_of(call, furthest) - lap + 1, 0)
    if sweep.window is not None:
        count *= 2
    return lap, count


@triton.jit
def _offsets(call, sweep, first_lap, arc):
    """An arc's first and last offset after the gear, and its shift."""
    lap = first_lap + (arc if sweep.window is None else arc // 2)
    shift = -lap * (call.period - call.collar)
    first, last = sweep.low, sweep.high
    if sweep.LAPS:
        first = tl.maximum(first, tl.where(lap == 0, 0, call.collar) - shift)
        last = tl.minimum(last, call.period - 1 - shift)
    if sweep.window is not None:
        rising = arc % 2 == 0
        first = tl.where(rising, first, tl.maximum(first, call.period - sweep.window - shift))
        last = tl.where(rising, tl.minimum(last, sweep.window - shift), last)
    return first, last, shift


@triton.jit
def keys_seen(sweep, keys, i, first, last):
    """The lowest and highest position that a query at `i` meets at these offsets, in int64."""
    place = (i // sweep.gear + sweep.lead).to(tl.int64)
    high = tl.minimum((place - first + 1) * sweep.gear - 1, tl.minimum(i - sweep.low, keys.highest))
    return tl.maximum((place - last) * sweep.gear, keys.lowest), high


@triton.jit
def over_keys(call, sweep, keys, i, first_lap, arc, TILE: tl.constexpr):
    first, last, shift = _offsets(call, sweep, first_lap, arc)
    low, high = keys_seen(sweep, keys, i, first, last)
    return _route(keys, shift, low, high, sweep.LISTED, sweep.INTERIOR, TILE)


@triton.jit
def over_queries(call, sweep, queries, keys, j, first_lap, arc, TILE: tl.constexpr):
    first, last, shift = _offsets(call, sweep, first_lap, arc)
    place = (j // sweep.gear - sweep.lead).to(tl.int64)
    low = tl.maximum((place + first) * sweep.gear, tl.maximum(j + sweep.low, queries.lowest))
    high = tl.minimum((place + last + 1) * sweep.gear - 1, queries.highest)
    high = tl.where((j >= keys.lowest) & (j <= keys.highest), high, -1)
    return _route(queries, shift, low, high, call.LISTED, sweep.INTERIOR, TILE)


@triton.jit
def _route(
    line, shift, low, high, LISTED: tl.constexpr, INTERIOR: tl.constexpr, TILE: tl.constexpr
):
    blind = low > high
    low, high = tl.where(blind, ENDLESS, low).to(tl.int32), tl.where(blind, -1, high).to(tl.int32)
    start, stop = _extent(line, tl.min(low), tl.max(high), LISTED)
    start = start // TILE * TILE
    count = tl.maximum(stop - start + TILE - 1, 0) // TILE
    before, interior = count, 0
    if INTERIOR:
        origin = line.first + start
        before = tl.minimum((tl.max(low) - origin + TILE - 1) // TILE, count)
        interior = tl.maximum((tl.min(high) + 1 - origin) // TILE - before, 0)
    return Route(shift, low, high, start, before, interior, count - interior)


@triton.jit
def _extent(line, lowest, highest, LISTED: tl.constexpr):
    """The shortest stretch of tokens that holds all of these positions."""
    if LISTED:
        start, stop = line.count, 0
        for first in range(0, line.count, SCAN):
            tokens = first + tl.arange(0, SCAN)
            at = positions(line, tokens, True)
            wanted = (at >= lowest) & (at <= highest)
            start = tl.minimum(start, tl.min(tl.where(wanted, tokens, line.count)))
            stop = tl.maximum(stop, tl.max(tl.where(wanted, tokens + 1, 0)))
    else:
        start, stop = lowest - line.first, highest + 1 - line.first
    return start, stop


@triton.jit
def tile_start(route, n, EDGE: tl.constexpr, TILE: tl.constexpr):
    """The first token of the n-th tile on the edges, or of the interior."""
    skipped = tl.where(n < route.before, 0, route.interior) if EDGE else route.before
    return route.start + (n + skipped) * TILE


@triton.jit
def lap_turn(call, sweep, shift):
    """The `rotation` that takes queries to a lap, or an empty tuple if they need none."""
    if sweep.LAPS and call.channels.inv_freq is not None:
        return rotation(call.channels, shift)
    else:
        return ()


@triton.jit
def scored(call, sweep, products, i, j, shift, platters_apart):
    """Scores in bits. `i` and `j` broadcast to the shape of the products."""
    scores = products * (call.scale * LOG2_E)
    if call.strength is not None:
        place = i // sweep.gear + sweep.lead + shift
        offset = place.to(tl.float32) - (j // sweep.gear).to(tl.float32)
        distance = tl.minimum(offset, call.period - offset) if call.WRAP else tl.abs(offset)
        across = tl.abs(platters_apart).to(tl.float32) * (call.strength * LOG2_E / call.depth)
        scores -= distance * (call.strength * LOG2_E / call.period) + across
    return scores


@triton.jit
def checked(sweep, route, scores, batch, held, start, streamed_at):
    """Scores (held, streamed) of an edge tile, with −∞ for hidden pairs. See `mask_as_bits`."""
    at = streamed_at[None, :]
    visible = (at >= route.low[:, None]) & (at <= route.high[:, None])
    if sweep.mask is not None:
        words = sweep.mask.data + batch * sweep.mask.batch + start // 64 * sweep.mask.column
        bits = tl.load(words + held.to(tl.int64) * sweep.mask.row) >> (start % 64)
        visible &= (bits[:, None] >> tl.arange(0, scores.shape[1])[None, :]) & 1 != 0
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def dropout_factors(call, sweep, query_head, key_platter, rows, columns):
    """A function of the pair alone, so that every kernel drops the same weights."""
    same = 0 * (rows + columns)
    noise, _, _, _ = tl.philox(
        tl.load(call.dropout.seed), same + rows, same + columns, same + query_head.to(tl.int32),
        same + (3 * key_platter + sweep.SOURCE).to(tl.int32),
    )  # fmt: skip
    return tl.where(tl.uint_to_uniform_float(noise) < call.dropout.rate, 0.0, call.dropout.boost)
