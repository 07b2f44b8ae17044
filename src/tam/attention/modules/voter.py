"""The voter: the parameters by which one layer chooses the sectors that all layers read."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tam.attention.geometry.problem import Problem
from tam.attention.geometry.stretches import own_positions
from tam.attention.sectors import votes
from tam.attention.sectors.votes import DIRECTION, NONE, SPREAD, Rules


class Voter(nn.Module):
    """It marks a token by its values in all heads, which no position has turned.

    A choice has no gradient, so `ContextExtension` fits these parameters apart from the others.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        rng = torch.Generator().manual_seed(0)
        weight = torch.randn(DIRECTION + 2, width, generator=rng, device="cpu")
        weight[DIRECTION:] = 0
        self.weight = nn.Parameter(weight / width**0.5)
        self.bias = nn.Parameter(F.pad(torch.tensor([3.0]), (DIRECTION + 1, 0)))
        self.log_sharpness = nn.Parameter(torch.tensor([2.0]))
        self.spread = nn.Parameter(F.pad(torch.full((2, 1), 0.3), (SPREAD // 2, SPREAD // 2)))

    @property
    def rules(self) -> Rules:
        return Rules(self.log_sharpness.exp(), self.spread)

    @torch.no_grad()
    def forward(self, v: Tensor) -> Tensor:
        """The marks (B, N, DIRECTION + 2) of tokens with these values (B, Hkv, N, E)."""
        exact = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(v.device.type, enabled=False):
            return marks_of(F.linear(*(x.to(exact) for x in (by_token(v), self.weight, self.bias))))

    @torch.compiler.disable
    def choose(self, problem: Problem, marks: Tensor, mask: Tensor | None) -> Tensor:
        """(B, Nq, sectors) on the CPU. `marks` and `mask` also cover a cache's keys."""
        ring, own, n_queries = problem.ring, own_positions(problem), problem.n_queries
        chosen = torch.full((len(marks), n_queries, ring.sectors), NONE)
        n_distant = marks.shape[1] - problem.n_keys
        for row, marked in enumerate(marks):
            first = own.starts[row % len(own.starts)]
            start = n_distant - first  # the column of the row's first real token
            at = torch.cat([torch.arange(max(0, first)), own.tensor()[row % len(own.starts)]])
            at = at[max(0, -first) :].to(marks.device)
            real = slice(max(0, n_queries - len(at)), None)
            seen = None if mask is None else mask[row % len(mask), real, start:]
            with torch.autocast(marks.device.type, enabled=False):
                chosen[row, real] = votes.choose(
                    marked[start:], at, seen, min(n_queries, len(at)), self.rules,
                    count=ring.sectors, size=ring.sector_size, gap=ring.sector_gap,
                )  # fmt: skip
        return chosen


def by_token(v: Tensor) -> Tensor:
    return v.transpose(1, 2).flatten(2)


def marks_of(raw: Tensor) -> Tensor:
    direction, weight, share = raw.split([DIRECTION, 1, 1], dim=-1)
    return torch.cat([F.normalize(direction, dim=-1), F.softplus(weight), F.logsigmoid(share)], -1)
