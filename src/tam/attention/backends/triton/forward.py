"""The forward kernel: a program takes one tile of one head's queries through all sweeps."""

from typing import NamedTuple

import triton
import triton.language as tl

from tam.attention import merge
from tam.attention.backends.triton import route as routes
from tam.attention.backends.triton import tiles
from tam.attention.backends.triton.route import LOG2_E
from tam.attention.backends.triton.tiles import Head

NO_KEYS = tl.constexpr(merge.NO_KEYS)


class Softmax(NamedTuple):
    """A softmax over the keys so far. Weights are relative to the highest score."""

    peak: tl.tensor  # (T,)
    total: tl.tensor  # (T,)
    mix: tuple  # (T, W)


class HeldQueries(NamedTuple):
    """The tile that a program holds. Rows past the end repeat the last query."""

    index: tl.tensor  # of the head, among B · H
    head: Head
    rows: tl.tensor
    wanted: tl.tensor  # the rows before the end
    i: tl.tensor


class Meeting(NamedTuple):
    """A tile of queries with a tile of keys."""

    scores: tl.tensor
    factors: tl.tensor  # of dropout
    k: tuple
    v: tuple
    k_addresses: tl.tensor


@triton.jit
def own_queries(call, n_queries, TILE: tl.constexpr):
    """Late queries have the most keys, so they start first."""
    count = (n_queries + TILE - 1) // TILE
    index = (tl.program_id(0) // count).to(tl.int64)
    head = tiles.head_at(index, call.groups, call.depth, call.repeats)
    every = (count - 1 - tl.program_id(0) % count) * TILE + tl.arange(0, TILE)
    rows = tl.minimum(every, n_queries - 1)
    i = routes.positions(routes.line_of(call, head.batch, 0), rows, call.LISTED)
    return HeldQueries(index, head, rows, every < n_queries, i)


@triton.jit
def no_keys(channels, TOKENS: tl.constexpr):
    nothing = tl.full((TOKENS,), 0, tl.float32)
    return Softmax(nothing + NO_KEYS, nothing, tiles.zeros(channels, TOKENS))


@triton.jit
def with_keys(softmax, scores, v, factors):
    peak = tl.maximum(softmax.peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - peak[:, None]), tl.exp2(softmax.peak - peak)
    total = softmax.total * decay + tl.sum(weights, 1)
    mix = tiles.mixed_into(tiles.scaled(softmax.mix, decay[:, None]), weights * factors, v)
    return Softmax(peak, total, mix)


@triton.jit
def finished(softmax):
    """The output and the LSE. A query that saw nothing has zeros and `NO_KEYS`."""
    blind = softmax.total == 0
    total = tl.where(blind, 1.0, softmax.total)
    lse = tl.where(blind, NO_KEYS, (softmax.peak + tl.log2(total)) / LOG2_E)
    return tiles.scaled(softmax.mix, 1 / total[:, None]), lse


@triton.jit
def far_weight(call, blend, index, near_lse, far_lse):
    """As `merge.calibrated`, for the head at this index among B · H."""
    head = index % (call.groups * call.depth * call.repeats)
    odds = far_lse - tl.load(blend.sharpness + head) * near_lse + tl.load(blend.offset + head)
    small = tl.exp(-tl.abs(odds))
    return (
        tl.where(odds > 0, 1.0, small) / (1 + small) * tl.load(blend.reach + head // call.repeats)
    )


@triton.jit
def load_for_lap(channels, rows, turn):
    return tiles.load_turned(channels, rows, turn) if len(turn) else tiles.load(channels, rows)


@triton.jit
def meet(call, sweep, own, q, keys, key_head, route, n, EDGE: tl.constexpr, TILE: tl.constexpr):
    """The held queries with the n-th tile of keys on the route's edges, or of its interior."""
    start = routes.tile_start(route, n, EDGE, TILE)
    columns = start + tl.arange(0, TILE)
    j = routes.positions(keys, columns, sweep.LISTED)
    if EDGE:
        columns = tl.minimum(columns, keys.count - 1)
    at = tiles.addresses(sweep.k, key_head, columns)
    k = tiles.load(call.channels, at)
    scores = routes.scored(
        call, sweep, tiles.products(q, k), own.i[:, None], j[None, :], route.shift,
        own.head.platter - key_head.platter,
    )  # fmt: skip
    if EDGE:
        scores = routes.checked(sweep, route, scores, own.head.batch, own.rows, start, j)
    factors = 1.0
    if call.dropout is not None:
        factors = routes.dropout_factors(
            call, sweep, own.index, key_head.platter, own.rows[:, None], columns[None, :]
        )
    v = tiles.load(call.channels, tiles.addresses(sweep.v, key_head, columns))
    return Meeting(scores, factors, k, v, at)


@triton.jit
def _sweep(softmax, call, sweep, queries, own, TILE: tl.constexpr):
    keys, group = routes.keys_of(call, sweep, own.head)
    lap, arcs = routes.arcs_between(
        call, sweep, tl.min(own.i), tl.max(own.i), keys.lowest, keys.highest
    )
    for arc in range(arcs):
        route = routes.over_keys(call, sweep, keys, own.i, lap, arc, TILE)
        turn = routes.lap_turn(call, sweep, route.shift)
        q = load_for_lap(call.channels, tiles.addresses(queries, own.head, own.rows), turn)
        for platter in range(call.depth):
            head = tiles.key_head(own.head.batch, group, platter)
            if sweep.INTERIOR:
                for n in range(route.interior):
                    tile = meet(call, sweep, own, q, keys, head, route, n, False, TILE)
                    softmax = with_keys(softmax, tile.scores, tile.v, tile.factors)
            for n in range(route.edges):
                tile = meet(call, sweep, own, q, keys, head, route, n, True, TILE)
                softmax = with_keys(softmax, tile.scores, tile.v, tile.factors)
    return softmax


@triton.jit
def _part(call, sweeps, queries, own, FAR: tl.constexpr, HELD: tl.constexpr, TILE: tl.constexpr):
    softmax = no_keys(call.channels, HELD)
    for n in tl.static_range(call.N_SWEEPS):
        if sweeps[n].FAR == FAR:
            softmax = _sweep(softmax, call, sweeps[n], queries[sweeps[n].QUERY], own, TILE)
    return finished(softmax)


@triton.jit(do_not_specialize=["n_queries"])
def forward(
    call, sweeps, queries, outs, lses, blend, n_queries, HELD: tl.constexpr, TILE: tl.constexpr
):
    """One output and LSE for each softmax; or, given `blend`, one output for both."""
    own = own_queries(call, n_queries, HELD)
    for part in tl.static_range(len(outs)):
        out, lse = _part(call, sweeps, queries, own, part, HELD, TILE)
        tiles.store(call.channels, tiles.addresses(outs[part], own.head, own.rows), own.wanted, out)
        tl.store(lses[part] + own.index * n_queries + own.rows, lse, own.wanted)
    if blend is not None:
        # The near output waits in memory, since the far keys' loop needs the registers.
        far, far_lse = _part(call, sweeps, queries, own, 1, HELD, TILE)
        share = far_weight(call, blend, own.index, lse, far_lse)[:, None]
        at = tiles.addresses(outs[0], own.head, own.rows)
        tl.debug_barrier()
        near = tiles.scaled(tiles.load(call.channels, at), 1 - share)
        tl.debug_barrier()
        tiles.store(call.channels, at, own.wanted, tiles.added(near, tiles.scaled(far, share)))
