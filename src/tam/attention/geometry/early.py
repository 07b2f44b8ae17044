"""Early queries, those within `exact_length`, attend with no gear, calibration or sectors."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tam.attention.geometry.problem import Choice, Problem
from tam.attention.geometry.stretches import own_positions


def early_queries(problem: Problem) -> Tensor:
    """(B or 1, Nq), on the CPU."""
    at = own_positions(problem).cut(slice(-problem.n_queries, None))
    return at.tensor() < problem.ring.exact_length


def ungeared(problem: Problem) -> Problem:
    """A cache keeps all of an early row among the problem's own keys."""
    ring = problem.ring._replace(gear=1, exact_length=0, sectors=0)
    return replace(problem, ring=ring, distant=None, correction=None, choice=None)


def by_position(problem: Problem, attend: Callable[[Problem], Tensor]) -> Tensor:
    """The output. Only queries that are early in some rows and not in others are computed twice."""
    if not problem.ring.exact_length:
        return attend(problem)
    if problem.distant is None and problem.n_keys <= problem.ring.exact_length:
        return attend(ungeared(problem))
    return _mixed(problem, attend)


@torch.compiler.disable
def _mixed(problem: Problem, attend: Callable[[Problem], Tensor]) -> Tensor:
    problem = replace(problem, starts=own_positions(problem).starts)  # a part's mask may not tell
    is_early = early_queries(problem)
    if not is_early.any():
        return attend(problem)
    if is_early.all():
        return attend(ungeared(problem))
    stop, start = int(is_early.any(0).nonzero()[-1]) + 1, int((~is_early).any(0).nonzero()[0])
    early, late = attend(_first(ungeared(problem), stop)), attend(_last(problem, start))
    shared = is_early[:, None, None, None, start:stop, None].to(early.device)
    both = torch.where(shared, early[..., start:, :], late[..., : stop - start, :])
    return torch.cat([early[..., :start, :], both, late[..., stop - start :, :]], dim=-2)


def _first(x: Problem, stop: int) -> Problem:
    keys = slice(0, x.n_keys - x.n_queries + stop)
    return replace(
        x,
        q=x.q[..., :stop, :],
        k=x.k[..., keys, :],
        v=x.v[..., keys, :],
        mask=None if x.mask is None else x.mask[:, :stop, keys],
        key_positions=None if x.key_positions is None else x.key_positions[:, keys],
    )


def _last(x: Problem, start: int) -> Problem:
    def cut(by_query: Tensor | None) -> Tensor | None:
        return None if by_query is None else by_query[..., start:, :]

    return replace(
        x,
        q=x.q[..., start:, :],
        mask=cut(x.mask),
        correction=x.correction and x.correction._replace(q=x.correction.q[..., start:, :]),
        choice=x.choice and Choice(x.choice.sectors[:, start:], cut(x.choice.mask)),
    )
