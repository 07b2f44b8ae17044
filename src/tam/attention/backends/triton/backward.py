"""The backward kernels: one holds queries and one holds keys, so no two programs share a sum.

Both compute the weights again from the LSE. With g the gradient of the output,

    gradient of a score = weight · (g · value − baseline)
    baseline            = g · output − gradient of the LSE
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tam.attention.backends.triton import route as routes
from tam.attention.backends.triton import tiles
from tam.attention.backends.triton.arguments import View
from tam.attention.backends.triton.forward import load_for_lap, meet, own_queries
from tam.attention.backends.triton.route import LOG2_E
from tam.attention.backends.triton.tiles import Head


class SoftmaxGradients(NamedTuple):
    """One softmax. Tensors are contiguous (B, G, D, R, Nq)."""

    out: View
    grad: View
    lse: Tensor
    lse_grad: Tensor
    baseline: Tensor  # `query_gradients` writes it, and `key_gradients` reads it


class HeldKeys(NamedTuple):
    """The tile that a program holds. Columns past the end repeat the last key."""

    head: Head
    columns: tl.tensor
    v: tuple


@triton.jit
def _into_queries(dq, call, tile, grad, lse, baseline, back):
    weights = tl.exp2(tile.scores - lse[:, None])
    slopes = weights * (tiles.products(grad, tile.v) * tile.factors - baseline[:, None])
    # The gradient is for the query as it was before the lap's turn.
    k = tiles.load_turned(call.channels, tile.k_addresses, back) if len(back) else tile.k
    return tiles.mixed_into(dq, slopes, k)


@triton.jit
def _sweep_keys(dq, call, sweep, queries, part, own, n_queries, TILE: tl.constexpr):
    entries = own.index * n_queries + own.rows
    grad = tiles.load(call.channels, tiles.addresses(part.grad, own.head, own.rows))
    lse, baseline = tl.load(part.lse + entries) * LOG2_E, tl.load(part.baseline + entries)
    keys, group = routes.keys_of(call, sweep, own.head)
    lap, arcs = routes.arcs_between(
        call, sweep, tl.min(own.i), tl.max(own.i), keys.lowest, keys.highest
    )
    for arc in range(arcs):
        route = routes.over_keys(call, sweep, keys, own.i, lap, arc, TILE)
        turn = routes.lap_turn(call, sweep, route.shift)
        back = routes.lap_turn(call, sweep, -route.shift)
        q = load_for_lap(call.channels, tiles.addresses(queries, own.head, own.rows), turn)
        for platter in range(call.depth):
            head = tiles.key_head(own.head.batch, group, platter)
            if sweep.INTERIOR:
                for n in range(route.interior):
                    tile = meet(call, sweep, own, q, keys, head, route, n, False, TILE)
                    dq = _into_queries(dq, call, tile, grad, lse, baseline, back)
            for n in range(route.edges):
                tile = meet(call, sweep, own, q, keys, head, route, n, True, TILE)
                dq = _into_queries(dq, call, tile, grad, lse, baseline, back)
    return dq


@triton.jit
def _write_baseline(call, part, own, n_queries):
    entries = own.index * n_queries + own.rows
    out = tiles.load(call.channels, tiles.addresses(part.out, own.head, own.rows))
    grad = tiles.load(call.channels, tiles.addresses(part.grad, own.head, own.rows))
    baseline = -tl.load(part.lse_grad + entries)
    for slab in tl.static_range(len(out)):
        baseline += tl.sum(out[slab].to(tl.float32) * grad[slab].to(tl.float32), 1)
    tl.store(part.baseline + entries, baseline, own.wanted)


@triton.jit(do_not_specialize=["n_queries"])
def query_gradients(
    call, sweeps, queries, parts, dqs, n_queries, HELD: tl.constexpr, TILE: tl.constexpr
):
    own = own_queries(call, n_queries, HELD)
    for part in tl.static_range(len(parts)):
        _write_baseline(call, parts[part], own, n_queries)
    tl.debug_barrier()
    for form in tl.static_range(len(queries)):
        dq = tiles.zeros(call.channels, HELD)
        for n in tl.static_range(call.N_SWEEPS):
            if form == sweeps[n].QUERY:
                dq = _sweep_keys(
                    dq, call, sweeps[n], queries[form], parts[sweeps[n].FAR], own, n_queries, TILE
                )
        at = tiles.addresses(dqs[form], own.head, own.rows)
        tiles.store(call.channels, at, own.wanted, tiles.scaled(dq, call.scale))


@triton.jit
def _into_keys(
    dk, dv, call, sweep, queries, part, own, k, j, line, index, head, route, turn, n,
    EDGE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One tile of the queries of `head`. Scores are (keys, queries) here."""
    start = routes.tile_start(route, n, EDGE, TILE)
    rows = start + tl.arange(0, TILE)
    i = routes.positions(line, rows, call.LISTED)
    if EDGE:
        rows = tl.minimum(rows, line.count - 1)
    q = load_for_lap(call.channels, tiles.addresses(queries, head, rows), turn)
    scores = routes.scored(
        call, sweep, tiles.products(k, q), i[None, :], j[:, None], route.shift,
        head.platter - own.head.platter,
    )  # fmt: skip
    if EDGE:
        scores = routes.checked(sweep, route, scores, head.batch, own.columns, start, i)
    factors = 1.0
    if call.dropout is not None:
        factors = routes.dropout_factors(
            call, sweep, index, own.head.platter, rows[None, :], own.columns[:, None]
        )
    entries = index * line.count + rows
    weights = tl.exp2(scores - tl.load(part.lse + entries)[None, :] * LOG2_E)
    grad = tiles.load(call.channels, tiles.addresses(part.grad, head, rows))
    dv = tiles.mixed_into(dv, weights * factors, grad)
    baseline = tl.load(part.baseline + entries)[None, :]
    slopes = weights * (tiles.products(own.v, grad) * factors - baseline)
    return tiles.mixed_into(dk, slopes, q), dv


@triton.jit
def _sweep_queries(dk, dv, call, sweep, queries, part, own, TILE: tl.constexpr):
    line = routes.line_of(call, own.head.batch, 0)
    keys, _ = routes.keys_of(call, sweep, own.head)
    k = tiles.load(call.channels, tiles.addresses(sweep.k, own.head, own.columns))
    j = routes.positions(keys, own.columns, sweep.LISTED)
    lap, arcs = routes.arcs_between(
        call, sweep, line.lowest, line.highest,
        tl.maximum(tl.min(j), keys.lowest), tl.minimum(tl.max(j), keys.highest),
    )  # fmt: skip
    heads = call.depth * call.repeats
    for arc in range(arcs):
        route = routes.over_queries(call, sweep, line, keys, j, lap, arc, TILE)
        turn = routes.lap_turn(call, sweep, route.shift)
        for member in range(heads):
            index = (own.head.batch * call.groups + own.head.group) * heads + member
            head = tiles.head_at(index, call.groups, call.depth, call.repeats)
            if sweep.INTERIOR:
                for n in range(route.interior):
                    dk, dv = _into_keys(
                        dk, dv, call, sweep, queries, part, own, k, j, line, index, head,
                        route, turn, n, False, TILE,
                    )  # fmt: skip
            for n in range(route.edges):
                dk, dv = _into_keys(
                    dk, dv, call, sweep, queries, part, own, k, j, line, index, head,
                    route, turn, n, True, TILE,
                )  # fmt: skip
    return dk, dv


@triton.jit(do_not_specialize=["n_keys"])
def key_gradients(
    call, sweeps, queries, parts, dks, dvs, n_keys, HELD: tl.constexpr, TILE: tl.constexpr
):
    """For the own keys, which the first sweep always has. StoredKeys ones need no gradient."""
    count = (n_keys + HELD - 1) // HELD
    head = tiles.head_at(tl.program_id(0) // count, call.groups, call.depth, 1)
    every = tl.program_id(0) % count * HELD + tl.arange(0, HELD)
    columns = tl.minimum(every, n_keys - 1)
    v = tiles.load(call.channels, tiles.addresses(sweeps[0].v, head, columns))
    own = HeldKeys(head, columns, v)
    dv = tiles.zeros(call.channels, HELD)
    for form in tl.static_range(len(dks)):
        dk = tiles.zeros(call.channels, HELD)
        for n in tl.static_range(call.N_SWEEPS):
            if form == sweeps[n].KEY:
                dk, dv = _sweep_queries(
                    dk, dv, call, sweeps[n], queries[sweeps[n].QUERY], parts[sweeps[n].FAR],
                    own, TILE,
                )  # fmt: skip
        at = tiles.addresses(dks[form], head, columns)
        tiles.store(call.channels, at, every < n_keys, tiles.scaled(dk, call.scale))
    tiles.store(call.channels, tiles.addresses(dvs, head, columns), every < n_keys, dv)
