"""The default backend, on PyTorch's fused kernels: picks the cheapest route for each call."""

import torch.nn.functional as F
from torch import Tensor

from tam.attention.backends import chunked, decode, fused, geared, tiles
from tam.attention.problem import Problem


def attend(problem: Problem) -> Tensor:
    if _is_ordinary(problem):
        return _ordinary(problem)
    if problem.dropout or problem.cap or not fused.exists_for(problem.q):
        # As in PyTorch's own SDPA, what no fused kernel computes is written out.
        return chunked.attend(problem)
    if problem.n_queries == 1 and not problem.needs_grad and problem.key_positions is None:
        return decode.attend(problem)
    if problem.is_geared:
        return geared.attend(problem.twisted())
    return tiles.attend(problem.twisted())


def _is_ordinary(problem: Problem) -> bool:
    """True where the torus changes nothing, so that a control is the host, bit for bit."""
    ring, reach = problem.ring, problem.n_keys - 1
    one_lap = not ring.wrap or problem.inv_freq is None or (ring.causal and reach < ring.period)
    return (
        problem.depth == 1
        and not problem.is_geared
        and problem.strength == 0
        and problem.mask is None
        and problem.cap is None
        and problem.n_queries in (1, problem.n_keys)
        and not 0 <= ring.window < reach
        and one_lap
    )


def _ordinary(problem: Problem) -> Tensor:
    q, k, v = (x.flatten(1, 3) for x in (problem.q, problem.k, problem.v))
    out = F.scaled_dot_product_attention(
        q,
        k,
        v,
        dropout_p=problem.dropout,
        is_causal=problem.ring.causal and problem.n_queries > 1,
        scale=problem.scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return out.unflatten(1, problem.q.shape[1:4])
