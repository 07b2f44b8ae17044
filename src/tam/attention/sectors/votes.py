"""How the last tokens before a query choose its sectors.

Each token has a mark: a direction, by which like tokens find each other, a weight, and a share of
the earlier votes that it lets stand. A token votes for the sectors that hold one like it, and the
fewer those are, the more its vote counts, as a rare word does in a search.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

DIRECTION = 64  # numbers of a mark. The weight and the log of the share follow them
VOTERS = 48  # tokens, the query's own among them
SPREAD = 5  # sectors that a vote reaches, centred on the one that it is for
QUERIES_AT_ONCE = 256
PAIRS_AT_ONCE = 2**24
NONE = -1


class Rules(NamedTuple):
    sharpness: Tensor  # (1,): how fast a match fades as two directions part
    spread: Tensor  # (2, SPREAD): for a match in a sector, and for the best within one of it


@torch.no_grad()
def choose(
    marks: Tensor, at: Tensor, seen: Tensor | None, n_queries: int, rules: Rules, *,
    count: int, size: int, gap: int,
) -> Tensor:  # fmt: skip
    """(Nq, count) on the CPU: the sectors of the last tokens of one row, filled up with `NONE`.

    Args:
        marks: (N, DIRECTION + 2), from the row's first real token on.
        at: (N,), their positions.
        seen: (Nq, N), which of them each query may see.
        n_queries: Nq.
        rules: A voter's.
        count: Sectors to choose, of those that begin `gap` before a query, or earlier.
        size: Tokens in a sector.
        gap: A token votes for the sectors that end half of this before it, or earlier.
    """
    chosen, first = torch.full((n_queries, count), NONE), len(at) - n_queries
    directions = marks[:, :DIRECTION]
    for start in range(0, n_queries, QUERIES_AT_ONCE):
        rows = slice(start, start + QUERIES_AT_ONCE)
        i = at[first:][rows]
        if (known := (int(i.max()) + 1 - gap // 2) // size) <= 0:
            continue
        voters = ((at > i.min() - VOTERS) & (at <= i.max())).nonzero()[:, 0]
        back = i[:, None] - at[voters]
        takes_part = (back >= 0) & (back < VOTERS)
        if seen is not None:
            takes_part &= seen[rows][:, voters]
        likeness = nearest(directions[voters], directions[: known * size], size)
        cast = votes(likeness, (at[voters] + 1 - gap // 2) // size, rules)
        tally = say(marks[voters], takes_part) @ cast
        best = _best(tally, (i - gap) // size + 1, count)
        chosen[rows, : best.shape[1]] = best.cpu()
    return chosen


def nearest(voters: Tensor, text: Tensor, size: int) -> Tensor:
    """(T, S): the greatest cosine between each voter's direction and any in each sector."""
    parts = voters.split(max(1, PAIRS_AT_ONCE // len(text)))
    return torch.cat([(part @ text.T).unflatten(1, (-1, size)).amax(-1) for part in parts])


def votes(likeness: Tensor, known: Tensor, rules: Rules) -> Tensor:
    """(T, S), from `nearest`. Each voter has heard of the first `known` (T,) sectors only."""
    is_known = torch.arange(likeness.shape[1], device=known.device) < known[:, None]
    match = ((likeness - 1) * rules.sharpness).exp() * is_known
    rarity = ((known.clamp(min=0)[:, None] + 1) / (match.sum(1, keepdim=True) + 0.5)).log()
    both = torch.stack([match, F.max_pool1d(match, 3, 1, 1) * is_known], dim=1)
    return F.conv1d(both, rules.spread[None].to(both), padding=SPREAD // 2)[:, 0] * rarity


def say(marks: Tensor, takes_part: Tensor) -> Tensor:
    """(Nq, T): how much each voter counts for a query, after the later ones have let it stand."""
    weight, log_share = marks[..., DIRECTION], marks[..., DIRECTION + 1] * takes_part
    later = log_share.flip(-1).cumsum(-1).flip(-1) - log_share
    return weight * later.exp() * takes_part


def _best(tally: Tensor, n_open: Tensor, count: int) -> Tensor:
    """Of each query's first `n_open` sectors. A tie goes to the later one."""
    sectors = torch.arange(tally.shape[1], device=tally.device)
    tally = tally.masked_fill(sectors >= n_open[:, None], -torch.inf)
    best = sectors.flip(0)[tally.flip(1).argsort(dim=1, descending=True, stable=True)[:, :count]]
    return best.masked_fill(best >= n_open[:, None], NONE)
