"""One new token against a KV cache, in one pass and a few calls. Shapes: see `platters.py`.

Keys are read where they lie. Each platter of keys is a head of its own. All whole laps are one
call, as heads of a strided view, each with its own turn of the query. The twist turns only the
query too, and the platter penalty is added when the results are merged. Keys beyond the collar are
copied only if they have yet to be turned to their geared positions, which a `KVCache` has done.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from tam.attention.backends import fused
from tam.attention.backends.geared import joined
from tam.attention.backends.merge import NO_KEYS, merge
from tam.attention.backends.stretches import Stretch, columns_of, near_and_far
from tam.attention.geometry import Ring, Span
from tam.attention.positions import turn
from tam.attention.problem import Problem, Stored

GAP = 256  # reading this many hidden keys is cheaper than another call

Part = tuple[Tensor, Tensor]  # outputs (B, G, parts, D, R, 1, W), and their LSEs


@torch.compiler.disable  # the length changes with every token
def attend(problem: Problem) -> Tensor:
    if problem.is_geared:
        return _geared(problem)
    keys, last = Stored(problem.k, problem.v, problem.mask), [problem.n_keys - 1]
    everything = Stretch(keys, [0], last, problem.ring._replace(gear=1))
    return _over(problem, last, [everything])[0].to(problem.q.dtype)


def _geared(problem: Problem) -> Tensor:
    groups = problem.groups_reading_far()
    positions, near, far = near_and_far(problem, groups)
    over_far = _over(replace(problem, q=problem.far_queries[:, groups]), positions, far)
    return joined(problem, groups, _over(problem, positions, near), over_far)


def _over(problem: Problem, positions: list[int], stretches: Iterable[Stretch]) -> Part:
    """The output (B, G, D, R, 1, W) and the LSE of the problem's queries over these keys."""
    q = problem.queries_by_key_platter()
    stretches = (x for x in stretches if x.keys.k.numel())
    out, lse = _merged(problem, q, [p for x in stretches for p in _parts(problem, q, positions, x)])
    return out[:, :, 0], lse[:, :, 0].clamp(min=NO_KEYS)


def _merged(problem: Problem, q: Tensor, parts: list[Part]) -> Part:
    if not parts:
        out = torch.zeros_like(q[:, :, :1], dtype=problem.score_dtype)
        return out, torch.full_like(out[..., 0], -torch.inf)
    outputs, lses = (torch.cat(x, dim=2) for x in zip(*parts, strict=True))
    out, lse = merge(outputs, lses, dim=2)
    return out[:, :, None], lse[:, :, None]


def _parts(problem: Problem, q: Tensor, positions: list[int], stretch: Stretch) -> Iterator[Part]:
    ring, count = stretch.ring, stretch.keys.n_keys
    rows = list(zip(stretch.starts, stretch.places, strict=True))
    lowest = max(0, min(place - (j + count - 1) // ring.gear for j, place in rows))
    highest = max(place - (j if ring.gear == 1 else max(0, j)) // ring.gear for j, place in rows)
    # Rows whose keys lie at the same offsets share every call.
    alike = len({(place - j // ring.gear, j % ring.gear) for j, place in rows}) == 1
    turns = problem.inv_freq is not None and ring.lap_of(highest) > 0
    if not turns and (ring.window < 0 or not alike):
        yield _call(problem, q, positions, stretch, 0, count, shift=0)
    elif alike:
        (j, place), gear = rows[0], ring.gear
        for (first, last, shift), laps in ring.repeated_spans(lowest, highest, GAP // gear):
            step = (ring.period - ring.collar) * gear
            start = max(0, (place - last) * gear - j) - (laps - 1) * step
            stop = min(count, (place - first + 1) * gear - j) - (laps - 1) * step
            yield _call(problem, q, positions, stretch, start, stop, shift, laps)
    else:
        by_row = (
            _parts(problem, q[row, None], positions[row : row + 1], stretch.of_row(row))
            for row in range(len(q))
        )
        outputs, lses = zip(*(_merged(problem, q[:1], list(x)) for x in by_row), strict=True)
        yield torch.cat(outputs), torch.cat(lses)


def _call(
    problem: Problem, q: Tensor, positions: list[int], stretch: Stretch,
    start: int, stop: int, shift: int, laps: int = 1,
) -> Part:  # fmt: skip
    """Over these columns, and the same ones of the `laps` − 1 nearer laps. The last has `shift`."""
    ring, size, (batch, groups, depth) = stretch.ring, stop - start, q.shape[:3]
    length = ring.period - ring.collar
    step = length * ring.gear
    stretch = columns_of(stretch, start, stop + (laps - 1) * step)
    k, v = (x.flatten(0, 3).unfold(1, size, step).mT for x in stretch.keys[:2])
    rows = q.reshape(batch, groups * depth, 1, -1, q.shape[-1])
    moves = [place - i + shift for place, i in zip(stretch.places, positions, strict=True)]
    if problem.inv_freq is not None and (laps > 1 or any(moves)):
        steps = torch.tensor(moves)[:, None] - length * torch.arange(laps - 1, -1, -1)
        rows = turn(rows, steps.to(problem.inv_freq)[:, None, :, None, None] * problem.inv_freq)
    rows = rows.expand(-1, -1, laps, -1, -1).flatten(0, 1)

    by_key = _bias(problem, stretch)
    bias = by_row = None if by_key is None else by_key.unfold(1, size, step)
    if bias is not None:
        bias = bias if len(bias) == 1 else bias.repeat_interleave(groups * depth, dim=0)
        bias = bias[:, :, None].expand(-1, -1, rows.shape[2], -1)
    out, lse = fused.by_head(rows, k, v, bias, problem.scale)
    shape = (batch, groups, depth, laps, *q.shape[3:])
    out, lse = out.reshape(shape), lse.reshape(shape[:-1])
    if depth > 1:
        lse = lse + problem.platter_bias()[:, None, :, None, None]
    if by_row is not None and (stretch.keys.mask is not None or ring.window >= 0):
        blind = by_row.amax(-1).isneginf()[:, None, None, :, None, None, None]
        lse = lse.masked_fill(blind, -torch.inf)
    return out.flatten(2, 3), lse.flatten(2, 3)


def _bias(problem: Problem, stretch: Stretch) -> Tensor | None:
    """(B or 1, K): the penalty along the ring, or −∞ for a hidden key. None if it is all zero."""
    ring, (k, _, mask), count = stretch.ring, stretch.keys, stretch.keys.n_keys
    bias = None
    if problem.strength or ring.window >= 0:
        tops = [p - j // ring.gear for p, j in zip(stretch.places, stretch.starts, strict=True)]
        capacity = 1 << max(count, *tops).bit_length()
        table = _falling_bias(ring, problem.strength, capacity, problem.score_dtype, k.device)
        if ring.gear == 1 and len(set(tops)) == 1 and tops[0] >= count - 1:
            bias = table[None, capacity - 1 - tops[0] :][:, :count]
        else:
            by_row = torch.tensor([stretch.starts, stretch.places], device=k.device)
            starts, places = by_row[..., None]
            d = places - (starts + torch.arange(count, device=k.device)) // ring.gear
            bias = table[capacity - 1 - d.clamp(min=0)]
    if mask is None:
        return bias
    visible = k.new_zeros((), dtype=problem.score_dtype) if bias is None else bias
    return torch.where(mask[:, 0], visible, -torch.inf)


@lru_cache(maxsize=32)
def _falling_bias(
    ring: Ring, strength: float, capacity: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The bias of the offsets `capacity` − 1 down to 0, which is the order that keys lie in."""
    d = torch.arange(capacity - 1, -1, -1, device=device)
    return ring.bias(d, Span(0, capacity, 0), strength, dtype)
