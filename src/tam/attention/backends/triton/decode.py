"""One new token against a KV cache, which is read once and where it lies.

One query cannot fill a GPU, so the keys of each head are split among programs, and a second kernel
merges their results. A program's rows are all the queries of a group. There is no loop over laps:
each key finds its own wrapped offset, and is turned to it as it is loaded.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tam.attention.backends.triton import route as routes
from tam.attention.backends.triton import tiles
from tam.attention.backends.triton.arguments import Blend, CommonArguments, SweepArguments, View
from tam.attention.backends.triton.forward import far_weight, finished, no_keys, with_keys
from tam.attention.backends.triton.plan import Plan, Source

PROGRAMS = 512  # a few for each multiprocessor of a large GPU
MAX_SHARES = 64  # of a group's keys
ROWS = 16  # the least that a matrix product takes
TILE_BYTES = 8192
OWN = tl.constexpr(int(Source.OWN))


def attend(plan: Plan) -> Tensor:
    problem, q, correction = plan.problem, plan.problem.q, plan.problem.correction
    call, (batch, groups, depth, repeats, _, width) = CommonArguments.of(plan), q.shape
    forms = [problem]
    if correction is not None:
        forms.append(replace(problem, q=correction.q.reshape_as(q)))
    queries = tuple(View.of(x.queries_by_key_platter().flatten(3, 5)[:, :, :, None]) for x in forms)
    sweeps = tuple(SweepArguments.of(plan, x, plan.keys(x), int(x.far)) for x in plan.sweeps)

    splits = max(1, min(PROGRAMS // (batch * groups * depth), MAX_SHARES // depth))
    shape = (len(forms), batch, groups, depth, splits, depth * repeats)
    outs = q.new_empty(*shape, width, dtype=torch.float32)
    lses = q.new_empty(shape, dtype=torch.float32)
    key_bytes = triton.next_power_of_2(width) * q.dtype.itemsize
    tile = min(64, max(16, TILE_BYTES // key_bytes))
    shares[batch * groups * depth * splits, triton.cdiv(depth * repeats, ROWS)](
        call, sweeps, queries, tuple(map(View.of, outs)), lses.unbind(), splits, ROWS, tile,
        num_stages=2 if key_bytes <= 512 else 1,  # or shared memory would not hold them
    )  # fmt: skip
    out = q.new_empty(q.shape)
    merge[(q.shape[:4].numel(),)](
        call, outs.unbind(), lses.unbind(), Blend.of(problem), out, depth * splits,
        triton.next_power_of_2(depth * splits), triton.next_power_of_2(width),
    )  # fmt: skip
    return out


@triton.jit
def _sweep(softmax, call, sweep, queries, head, rows, splits, TILE: tl.constexpr):
    """This program's share of the sweep. `head` is that of the keys, with the split as repeat."""
    i = routes.line_of(call, head.batch, 0).first
    keys, group = routes.keys_of(call, sweep, head)
    key_head = tiles.key_head(head.batch, group, head.platter)
    low, high = routes.keys_seen(sweep, keys, i, sweep.low, sweep.high)
    count = tl.maximum(high + 1 - low, 0)
    share = (count + splits * TILE - 1) // (splits * TILE) * TILE
    start = (low + head.repeat * share).to(tl.int32)
    size = tl.minimum(share, count - head.repeat * share).to(tl.int32)

    place = i // sweep.gear + sweep.lead
    at = tiles.addresses(queries, head, rows)
    rotary: tl.constexpr = call.channels.inv_freq is not None
    if rotary and sweep.GEARED:
        q = tiles.load_turned(call.channels, at, tiles.rotation(call.channels, place - i))
    else:
        q = tiles.load(call.channels, at)

    for done in range(0, size, TILE):
        every = done + tl.arange(0, TILE)
        visible, j = every < size, start + tl.minimum(every, size - 1)
        columns, shift = j - keys.first, 0 * j
        if sweep.LAPS:
            shift = -routes.lap_of(call, place - j // sweep.gear) * (call.period - call.collar)
        if sweep.window is not None:
            offset = place - j // sweep.gear + shift
            visible &= tl.minimum(offset, call.period - offset) <= sweep.window
        if sweep.mask is not None:
            row = sweep.mask.data + head.batch * sweep.mask.batch
            visible &= tl.load(row + columns.to(tl.int64) * sweep.mask.column)

        k_at = tiles.addresses(sweep.k, key_head, columns)
        # Own keys have yet to be put in gear. A lap turns the key back, and not the query on.
        if rotary and (sweep.LAPS or (sweep.GEARED and sweep.SOURCE == OWN)):
            steps = j // sweep.gear - j - shift if sweep.SOURCE == OWN else -shift
            k = tiles.load_turned(
                call.channels, k_at, tiles.rotation(call.channels, steps[:, None])
            )
        else:
            k = tiles.load(call.channels, k_at)
        apart = rows[:, None] // call.repeats - head.platter
        scores = routes.scored(
            call, sweep, tiles.products(q, k), i, j[None, :], shift[None, :], apart
        )
        v = tiles.load(call.channels, tiles.addresses(sweep.v, key_head, columns))
        softmax = with_keys(softmax, tl.where(visible[None, :], scores, -float("inf")), v, 1.0)
    return softmax


@triton.jit
def shares(call, sweeps, queries, outs, lses, splits, ROWS: tl.constexpr, TILE: tl.constexpr):
    """For each softmax, outputs (B, G, D, splits, D · R, W) and their LSEs."""
    index, n_rows = tl.program_id(0).to(tl.int64), call.depth * call.repeats
    head = tiles.head_at(index, call.groups, call.depth, splits)
    every = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(every, n_rows - 1)
    for part in tl.static_range(len(outs)):
        softmax = no_keys(call.channels, ROWS)
        for n in tl.static_range(call.N_SWEEPS):
            if part == sweeps[n].FAR:
                softmax = _sweep(softmax, call, sweeps[n], queries[part], head, rows, splits, TILE)
        out, lse = finished(softmax)
        tiles.store(call.channels, tiles.addresses(outs[part], head, rows), every < n_rows, out)
        tl.store(lses[part] + index * n_rows + rows, lse, every < n_rows)


@triton.jit
def _merged(call, outs, lses, entries, present, channel):
    lse = tl.load(lses + entries, present, -float("inf"))
    peak = tl.max(lse)
    weights = tl.exp(lse - peak)
    total = tl.sum(weights)
    wanted = present[:, None] & (channel[None, :] < call.channels.WIDTH)
    out = tl.load(outs + entries[:, None] * call.channels.WIDTH + channel[None, :], wanted, 0.0)
    return tl.sum(out * weights[:, None], 0) / total, peak + tl.log(total)


@triton.jit
def merge(call, outs, lses, blend, result, n_shares, SHARES: tl.constexpr, CHANNELS: tl.constexpr):
    """A program merges the shares of one query head."""
    index, n_rows = tl.program_id(0).to(tl.int64), call.depth * call.repeats
    share, channel = tl.arange(0, SHARES), tl.arange(0, CHANNELS)
    entries = (index // n_rows * n_shares + share) * n_rows + index % n_rows
    out, lse = _merged(call, outs[0], lses[0], entries, share < n_shares, channel)
    if blend is not None:
        far, far_lse = _merged(call, outs[1], lses[1], entries, share < n_shares, channel)
        out += far_weight(call, blend, index, lse, far_lse) * (far - out)
    tl.store(result + index * call.channels.WIDTH + channel, out, channel < call.channels.WIDTH)
