"""One new token against a KV cache, which is read where it lies and never copied.

Each platter of keys is a head of its own, and each lap a call of its own. The twist and the laps
turn only the query, and the platter penalty is added when the results are merged.
"""

from functools import lru_cache

import torch
from torch import Tensor

from tam.attention.backends import fused
from tam.attention.backends.merge import merge
from tam.attention.geometry import Ring, Span
from tam.attention.problem import Problem

GAP = 256  # reading this many hidden keys is cheaper than another call


@torch.compiler.disable  # the length changes with every token
def attend(problem: Problem) -> Tensor:
    n_keys, q = problem.n_keys, problem.queries_by_key_platter()
    k, v = (x.flatten(1, 3) for x in (problem.k, problem.v))  # (B, G·D, Nk, W)
    capacity = 1 << n_keys.bit_length()
    bias = _bias(problem.ring, problem.strength, capacity, problem.score_dtype, q.device)
    bias = bias[None, -n_keys:]
    if problem.mask is not None:
        bias = bias.masked_fill(~problem.mask[:, 0], -torch.inf)

    outputs, lses = [], []
    for span in problem.spans(GAP):
        keys = slice(n_keys - 1 - span.last, n_keys - span.first)
        rows = problem.advance(q, span.shift).reshape(*k.shape[:2], 1, -1, k.shape[-1])
        rows_bias = bias[:, None, None, keys].expand(-1, -1, rows.shape[3], -1)
        out, lse = fused.forward(rows, k[:, :, keys], v[:, :, keys], rows_bias, problem.scale)
        if problem.mask is not None:
            lse = lse.masked_fill(bias[:, None, None, None, keys].isneginf().all(-1), -torch.inf)
        outputs.append(out.reshape(q.shape))
        lses.append(lse.reshape(q.shape[:-1]) + problem.platter_bias()[:, :, None, None])
    return merge(torch.cat(outputs, dim=2), torch.cat(lses, dim=2), dim=2)[0].to(q.dtype)


@lru_cache(maxsize=32)
def _bias(
    ring: Ring, strength: float, capacity: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The bias of the last `capacity` keys. Every shorter cache uses the end of it."""
    d = torch.arange(capacity - 1, -1, -1, device=device)
    return ring.bias(d, Span(0, capacity, 0), strength, dtype)
