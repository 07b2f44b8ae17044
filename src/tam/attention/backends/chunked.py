"""The readable backend: matmul and softmax over chunks of queries, recomputed in backward.

It is the one that can return or edit attention weights. Shapes: see `platters.py`.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tam.attention.backends.merge import NO_KEYS
from tam.attention.calibration import far_share
from tam.attention.gear import KeySet, key_sets
from tam.attention.problem import Problem

SCORES_PER_CHUNK = {"cpu": 2**22, "cuda": 2**26}
MAX_CHUNK = 128


def attend(problem: Problem) -> Tensor:
    exact = _prepared(problem)
    weights_of = _weigher(exact)

    def chunk_output(_q: Tensor, rows: slice) -> Tensor:
        return _mix(exact, *weights_of(rows))

    # q is an argument because `checkpoint` replays dropout only on its arguments' devices.
    run = (
        partial(checkpoint, chunk_output, use_reentrant=False)
        if problem.needs_grad
        else chunk_output
    )
    outputs = [run(exact.q, rows) for rows in _chunks(exact)]
    return torch.cat(outputs, dim=-2).to(problem.q.dtype)


def attend_with_weights(
    problem: Problem, reduce: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The output, and the weights after `reduce` has made each chunk's (…, queries, Nk)."""
    outputs, reduced = [], []
    with torch.autocast(problem.q.device.type, enabled=False):
        exact = _prepared(problem)
        weights_of = _weigher(exact)
        for rows in _chunks(exact):
            weights, keys = weights_of(rows)
            outputs.append(_mix(exact, weights, keys))
            reduced.append(F.pad(reduce(weights), (keys.start, problem.n_keys - keys.stop)))
    return torch.cat(outputs, dim=-2).to(problem.q.dtype), torch.cat(reduced, dim=-2)


def attend_edited(problem: Problem, edit: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The output and all weights (B, G, D, R, Nq, D, Nk), after `edit` has changed the weights."""
    with torch.autocast(problem.q.device.type, enabled=False):
        exact = _prepared(problem)
        weights, keys = _weigher(exact)(slice(None))
        weights = edit(F.pad(weights, (keys.start, problem.n_keys - keys.stop)))
        return _mix(exact, weights, range(problem.n_keys)).to(problem.q.dtype), weights


def _prepared(problem: Problem) -> Problem:
    dtype = problem.score_dtype
    exact = problem.regrouped(lambda x: x.to(dtype))
    if exact.correction is not None:
        exact.correction = exact.correction._replace(q=exact.correction.q.to(dtype))
    if (distant := exact.distant) is not None and distant.groups is not None:
        # The other groups give their far keys no weight, so zeros can stand for them.
        zeros = exact.k.new_zeros(*exact.k.shape[:4], *distant.far.k.shape[4:])
        k, v = (zeros.index_copy(1, distant.groups, x) for x in distant.far[:2])
        exact.distant = distant._replace(far=distant.far._replace(k=k, v=v), groups=None)
    return exact.twisted()


def _weigher(problem: Problem) -> Callable[[slice], tuple[Tensor, range]]:
    if problem.is_geared:
        return partial(_geared_weights, problem, *key_sets(problem))
    return partial(_weights, problem)


def _chunks(problem: Problem) -> list[slice]:
    scores_per_query = (
        problem.q.shape[:4].numel() * problem.depth * (problem.n_distant + problem.n_keys)
    )
    budget = SCORES_PER_CHUNK.get(problem.q.device.type, SCORES_PER_CHUNK["cpu"])
    size = max(1, min(MAX_CHUNK, budget // max(1, scores_per_query)))
    return [slice(start, start + size) for start in range(0, problem.n_queries, size)]


def _scores(problem: Problem, q: Tensor, k: Tensor) -> Tensor:
    return problem.capped(torch.einsum("bgprie,bgsje->bgprisj", q, k))


def _weights(problem: Problem, rows: slice) -> tuple[Tensor, range]:
    """Softmax weights (B, G, D, R, queries, D, keys), and the stretch of keys that they cover."""
    queries, device = problem.positions(rows), problem.q.device
    q = problem.q[..., rows, :] * problem.scale
    reached = [(span, span.keys(queries, problem.n_keys)) for span in problem.spans(MAX_CHUNK)]
    reached = [(span, keys) for span, keys in reached if keys]
    covered = range(min(k.start for _, k in reached), max(k.stop for _, k in reached))

    scores = q.new_full((*q.shape[:-1], problem.depth, len(covered)), -torch.inf)
    i = torch.arange(queries.start, queries.stop, device=device)
    for span, keys in reached:
        d = i[:, None] - torch.arange(keys.start, keys.stop, device=device)
        bias = problem.ring.bias(d, span, problem.strength, q.dtype)[:, None, :]
        bias = bias + problem.platter_bias()[:, None, None, :, None]
        k = problem.k[:, :, :, 0, keys.start : keys.stop]
        lap = _scores(problem, problem.advance(q, span.shift), k) + bias
        # Neighbouring laps share the keys on their border. Each (query, key) is in at most one.
        columns = slice(keys.start - covered.start, keys.stop - covered.start)
        scores[..., columns] = torch.where(bias > -torch.inf, lap, scores[..., columns])

    if problem.mask is not None:
        allowed = problem.mask[:, None, None, None, rows, None, covered.start : covered.stop]
        scores = scores.masked_fill(~allowed, -torch.inf)
    scores = scores.flatten(-2)
    if problem.mask is None:  # every query sees at least itself
        weights = scores.softmax(-1)
    else:
        blind = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return weights.unflatten(-1, (problem.depth, -1)), covered


def _geared_weights(
    problem: Problem, near: list[KeySet], far: list[KeySet], rows: slice
) -> tuple[Tensor, range]:
    """Like `_weights`, from one softmax over the near keys and one over the far keys."""
    covered = range(-problem.n_distant, problem.n_keys)
    weights, lses = [], []
    for sets in (near, far):
        q = problem.q[..., rows, :]
        scores = q.new_full((*q.shape[:-1], problem.depth, len(covered)), NO_KEYS)
        for block in (block for keys in sets for block in keys.blocks(rows)):
            k, bias = block.keys.k[:, :, :, 0], block.bias()[:, None, None, None, :, None]
            bias = bias + problem.platter_bias()[:, None, None, :, None]
            part = _scores(problem, block.q * problem.scale, k) + bias
            columns = slice(block.keys.first, block.keys.first + k.shape[-2])
            scores[..., columns] = torch.where(bias > -torch.inf, part, scores[..., columns])
        scores = scores.flatten(-2)
        weights.append(scores.softmax(-1) * (scores > NO_KEYS))
        lses.append(scores.logsumexp(-1))
    share = far_share(lses[0], lses[1], problem.correction)[..., None]
    return torch.lerp(weights[0], weights[1], share).unflatten(-1, (problem.depth, -1)), covered


def _mix(problem: Problem, weights: Tensor, keys: range) -> Tensor:
    """Distant keys have negative columns."""
    if problem.dropout:
        weights = F.dropout(weights, problem.dropout)
    v = problem.v[:, :, :, 0, max(0, keys.start) : keys.stop]
    if (distant := problem.distant) is not None:
        v = torch.cat([distant.anchors.v[:, :, :, 0], distant.far.v[:, :, :, 0], v], dim=-2)
    return torch.einsum("bgprisj,bgsje->bgprie", weights, v)
