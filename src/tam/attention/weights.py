"""The attention weights themselves, to look at or to edit. They merge just as outputs do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tam.attention.backends import chunked
from tam.attention.geometry.problem import Change, Problem
from tam.attention.geometry.stretches import Stretch, stretches_of
from tam.attention.merge import Attended, calibrated, merged, unattended


def with_weights(problem: Problem, reduce: Change) -> tuple[Tensor, Tensor]:
    """The output, and the weights after `reduce` has made each chunk's (…, queries, Nk)."""
    outputs, reduced = [], []
    with torch.autocast(problem.q.device.type, enabled=False):
        stretches = _prepared(problem)
        for rows in chunked.chunks(problem):
            outputs.append(chunked.mix(problem, weights := _weights(problem, stretches, rows)))
            reduced.append(reduce(weights))
    return torch.cat(outputs, dim=-2).to(problem.q.dtype), torch.cat(reduced, dim=-2)


def edited(problem: Problem, edit: Change) -> tuple[Tensor, Tensor]:
    """The output and all weights (B, G, D, R, Nq, D, Nk), after `edit` has changed the weights."""
    with torch.autocast(problem.q.device.type, enabled=False):
        weights = edit(_weights(problem, _prepared(problem), slice(None)))
        return chunked.mix(problem, weights).to(problem.q.dtype), weights


def _prepared(problem: Problem) -> list[Stretch]:
    return [chunked.exact(stretch).turned() for stretch in stretches_of(problem)]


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
