"""The backend on PyTorch's FlexAttention, which compiles to a Triton kernel on a GPU.

Each lap is one call. A group's D platters of keys become one KV head, with a token's platters side
by side, so that FlexAttention's block mask skips the hidden tokens.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from tam.attention.backends import sdpa
from tam.attention.geometry.stretches import Stretch
from tam.attention.merge import NO_KEYS, Attended, merged, unattended
from tam.attention.ring.laps import Span
from tam.support.internals.torch import allow_recompiles

LEAST_WIDTH = 16  # the compiled kernel refuses narrower heads
KERNELS = 64  # each mix of dtype, shape, mask, penalty and gradient compiles one of its own


@torch.compiler.disable
def attend(stretch: Stretch) -> Attended:
    # FlexAttention has no dropout, and one new token is not worth building a block mask for.
    if stretch.dropout or (stretch.n_queries == 1 and not stretch.needs_grad):
        return sdpa.attend(stretch)
    stretch, parts = stretch.twisted(), []
    for span in stretch.spans():
        if (seen := stretch.trimmed(span)).n_keys:
            with allow_recompiles(KERNELS):
                parts.append(_lap(seen, span))
    return merged(parts or [unattended(stretch.q)])


def _lap(x: Stretch, span: Span) -> Attended:
    """All numbers reach the kernel in tensors, so that new values need no new compilation."""
    (batch, _, depth, repeats, n_queries, width), device = x.q.shape, x.q.device
    q = x.rotated_queries(slice(None), span.shift).flatten(1, 3)  # (B, G·D·R, Nq, W)
    k, v = (t[:, :, :, 0].transpose(2, 3).flatten(2, 3) for t in (x.k, x.v))  # (B, G, Nk·D, W)
    q, k, v = (F.pad(t, (0, max(0, LEAST_WIDTH - width))).contiguous() for t in (q, k, v))

    def by_row(values: Tensor) -> Tensor:
        return values.expand(batch, -1).to(torch.int32, memory_format=torch.contiguous_format)

    i, token = x.query_at.tensor(device), torch.arange(x.n_keys * depth, device=device) // depth
    j, place = x.key_at.tensor(device)[:, token], x.place(i)
    # In this lap, each query sees the keys from position `low` to position `high`.
    low = ((place - span.last) * x.gear).clamp(x.members.start, x.members.stop)
    high = torch.minimum((place - span.first + 1) * x.gear - 1, i - x.nearest)
    low, high = by_row(low), by_row(high.clamp(-1, x.members.stop - 1))
    entry, key_place, j = by_row(place - span.first), by_row(j // x.gear), by_row(j)
    mask = None if x.mask is None else x.mask.expand(batch, -1, -1)

    def is_visible(b: Tensor, _head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        visible = (j[b, column] >= low[b, row]) & (j[b, column] <= high[b, row])
        return visible if mask is None else visible & mask[b, row, token[column]]

    offsets = torch.arange(span.first, span.last + 1, device=device)
    along = x.ring.bias(offsets, span, x.strength, x.score_dtype)
    last = torch.full((), len(along) - 1, device=device)
    across = x.platter_bias().repeat_interleave(repeats, dim=0).repeat(x.q.shape[1], 1)
    platter, cap, has_penalty = (
        torch.arange(len(token), device=device) % depth,
        x.cap,
        x.strength > 0,
    )

    def changed(score: Tensor, b: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        score = score if cap is None else (score / cap).tanh() * cap
        if not has_penalty:
            return score
        offset = torch.minimum((entry[b, row] - key_place[b, column]).clamp(min=0), last)
        return score + along[offset] + across[head, platter[column]]

    blocks = _for(create_block_mask, q)(is_visible, batch, None, n_queries, len(token), device)
    out, extras = _for(flex_attention, q)(
        q, k, v, changed, blocks, x.scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    out, lse = out[..., :width], extras.lse.clamp(min=NO_KEYS)
    return Attended(out.unflatten(1, x.q.shape[1:4]), lse.unflatten(1, x.q.shape[1:4]))


def _for(function: Callable[..., Any], q: Tensor) -> Callable[..., Any]:
    """Uncompiled, FlexAttention builds every score. That serves only to test it without a GPU."""
    return _compiled(function) if q.is_cuda else function


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
