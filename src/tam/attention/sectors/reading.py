"""Attention over the sectors that each query has chosen.

Every chosen key lies at one short offset. A host attends most, and copies best, at short offsets,
and a key carries the order of its own neighbours with it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tam.attention.geometry.positions import Positions
from tam.attention.geometry.problem import Groups, Problem
from tam.attention.geometry.ring import ENDLESS, Ring
from tam.attention.geometry.rotary import turn
from tam.attention.geometry.stretches import Stretch, own_positions
from tam.attention.merge import Attended, end_to_end, unattended
from tam.attention.sectors.packing import Packed, rounded
from tam.attention.sectors.votes import NONE

TILE = {"cpu": 64, "cuda": 512}  # queries that meet all of each other's sectors, under a mask
LINE = Ring(period=ENDLESS, collar=0, window=-1, wrap=False, causal=True)


def offset_of(ring: Ring) -> int:
    return min(ring.collar // 8, ring.period // 32)


def in_sectors(
    k: Tensor, v: Tensor, first: int, sectors: Tensor, size: int, inv_freq: Tensor | None
) -> tuple[Tensor, Tensor]:
    """(G, S, size, W) of keys and values (G, N, W) from position `first` on. Keys are unturned."""
    at = sectors[:, None] * size + torch.arange(size)
    k, v = (x[:, (at - first).to(x.device)] for x in (k, v))
    return k if inv_freq is None else turn(k, -at.to(inv_freq)[..., None] * inv_freq), v


def attend(problem: Problem, groups: Groups, score: Callable[[Stretch], Attended]) -> Attended:
    """Of the groups that read far."""
    q, at = problem.far_queries[:, groups], own_positions(problem)
    if not q.numel():
        return unattended(q)
    i = at.tensor()[:, -problem.n_queries :].expand(len(q), -1)
    if (inv_freq := problem.inv_freq) is not None:
        steps = offset_of(problem.ring) - i.to(inv_freq)
        q = turn(q, steps[:, None, None, None, :, None] * inv_freq)
    starts = at.starts * (len(q) // len(at.starts))
    rows = (
        _row(problem, row, groups, q[row, None], i[row], starts[row], score)
        for row in range(len(q))
    )
    return Attended(*map(torch.cat, zip(*rows, strict=True)))


def _row(
    problem: Problem, row: int, groups: Groups, q: Tensor, i: Tensor, first: int,
    score: Callable[[Stretch], Attended],
) -> Attended:  # fmt: skip
    """`first` is the position of the row's first own key."""
    assert problem.choice is not None
    ring, (chosen, mask), parts = problem.ring, problem.choice, []
    wanted = _distinct(chosen[row])
    k, v = _keys(problem, row, groups, first, wanted)
    tile = TILE.get(q.device.type, TILE["cpu"])
    for start in range(0, len(i), tile):
        rows = slice(start, start + tile)
        if not len(own := _distinct(chosen[row, rows])):
            parts.append(unattended(q[..., rows, :]))
            continue
        j = own[:, None] * ring.sector_size + torch.arange(ring.sector_size)
        is_chosen = (chosen[row, rows, :, None] == own).any(1)[..., None]
        is_far = (j >= ring.anchors) & (j <= i[rows, None, None] - ring.sector_gap)
        visible = (is_chosen & is_far).flatten(1).to(q.device)
        if mask is not None:
            columns = j.flatten() + (mask.shape[-1] - problem.n_keys - first)
            visible &= mask[row % len(mask), rows][:, columns.to(q.device)]
        places = torch.searchsorted(wanted, own).to(q.device)
        keys = (x if len(own) == len(wanted) else x.index_select(1, places) for x in (k, v))
        out, lse = score(_stretch(problem, q[..., rows, :], visible, *keys))
        parts.append(Attended(out.to(lse.dtype), lse))
    return end_to_end(parts)


def _distinct(chosen: Tensor) -> Tensor:
    return chosen[chosen != NONE].unique()


def _keys(
    problem: Problem, row: int, groups: Groups, first: int, sectors: Tensor
) -> tuple[Tensor, Tensor]:
    """From the cache if they have left the collar there, and else from the problem's own."""
    packed = problem.distant.packed[row] if problem.distant else None
    is_packed, parts = sectors < (0 if packed is None else packed.n_sectors), []
    if packed is not None and is_packed.any():
        packed = packed.taken(sectors[is_packed].to(problem.k.device))
        if (
            len(packed.codes) == problem.k.shape[1]
        ):  # a cache that is to be read again has all groups
            packed = Packed(packed.codes[groups], packed.ranges[groups])
        parts.append(packed.unpacked(problem.k.dtype))
    if not parts or not is_packed.all():
        k, v = (x[row, groups, 0, 0] for x in (problem.k, problem.v))
        own = in_sectors(
            k, v, first, sectors[~is_packed], problem.ring.sector_size, problem.inv_freq
        )
        parts.append(rounded(*own))
    if len(parts) == 1:
        return parts[0]
    return torch.cat([parts[0][0], parts[1][0]], 1), torch.cat([parts[0][1], parts[1][1]], 1)


def _stretch(problem: Problem, q: Tensor, visible: Tensor, k: Tensor, v: Tensor) -> Stretch:
    """Keys that all lie before the queries, and that the mask alone tells apart."""
    n_queries, n_keys = visible.shape
    k, v = (x.flatten(1, 2)[None, :, None, None] for x in (k, v))
    return Stretch(
        q, k, v, LINE, 0.0, problem.scale, visible[None], dropout=problem.dropout, cap=problem.cap,
        query_at=Positions([n_keys], n_queries), key_at=Positions([0], n_keys),
        members=range(ENDLESS), nearest=0, is_far=True, is_stored=True,
    )  # fmt: skip
