"""The attention weights themselves, to look at or to edit. They merge just as outputs do."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tam.attention.backends import chunked
from tam.attention.geometry.early import early_queries, ungeared
from tam.attention.geometry.problem import Change, Problem
from tam.attention.geometry.stretches import Stretch, stretches_of
from tam.attention.merge import Attended, calibrated, merged, unattended
from tam.support.errors import TamError


def with_weights(problem: Problem, reduce: Change) -> tuple[Tensor, Tensor]:
    """The output, and the weights after `reduce` has made each chunk's (…, queries, Nk)."""
    outputs, reduced = [], []
    with torch.autocast(problem.q.device.type, enabled=False):
        weights_of = _prepared(problem)
        for rows in chunked.chunks(problem):
            outputs.append(chunked.mix(problem, weights := weights_of(rows)))
            reduced.append(reduce(weights))
    return torch.cat(outputs, dim=-2).to(problem.q.dtype), torch.cat(reduced, dim=-2)


def edited(problem: Problem, edit: Change) -> tuple[Tensor, Tensor]:
    """The output and all weights (B, G, D, R, Nq, D, Nk), after `edit` has changed the weights."""
    with torch.autocast(problem.q.device.type, enabled=False):
        weights = edit(_prepared(problem)(slice(None)))
        return chunked.mix(problem, weights).to(problem.q.dtype), weights


def _prepared(problem: Problem) -> Callable[[slice], Tensor]:
    """The function from some queries to their weights."""

    def of(x: Problem) -> Callable[[slice], Tensor]:
        return partial(_weights, x, [chunked.exact(part).turned() for part in stretches_of(x)])

    if not problem.ring.exact_length and not problem.ring.sectors:
        return of(problem)
    if (is_early := early_queries(problem)).all():
        return of(ungeared(problem))
    if problem.ring.sectors:
        raise TamError(
            f"A layer with sectors gives attention weights for {problem.ring.exact_length} tokens "
            "at most. For longer inputs, load the host with 'sdpa' and ask for none."
        )
    early, late = of(ungeared(problem)), of(problem)
    is_early = is_early[:, None, None, None, :, None, None].to(problem.q.device)
    return lambda rows: torch.where(is_early[..., rows, :, :], early(rows), late(rows))


def _weights(problem: Problem, stretches: list[Stretch], rows: slice) -> Tensor:
    def over(chosen: list[Stretch]) -> Attended:
        parts = [
            Attended(F.pad(weights, (at.start, problem.n_keys - at.stop)).flatten(-2), lse)
            for weights, lse, at in (chunked.softmax(stretch, rows) for stretch in chosen)
        ]
        like = problem.q[..., rows, :1].expand(*[-1] * 5, problem.depth * problem.n_keys)
        return merged(parts or [unattended(like)])

    if problem.correction is None:
        return over(stretches).out.unflatten(-1, (problem.depth, -1))
    near, far = (over([x for x in stretches if x.is_far == side]) for side in (False, True))
    return calibrated(near, far, slice(None), problem.correction)[..., None, :]
