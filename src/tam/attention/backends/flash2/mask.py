"""A mask for kernels that take none, written into extra channels of q and k.

Padding and packed documents cut the keys into a few runs, each of which a query sees whole or not
at all. Each run gets a channel: a key marks its own, and a query marks those that it must not see,
so that their product buries the score. Visible scores gain exactly zero. Unlike variable-length
calls, this leaves every token at its position, which the bands rely on.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tam.attention.geometry.stretches import Stretch
from tam.support.errors import TamError

# Far below any real score, yet small enough for float32 to subtract it from itself in a softmax.
BURIED = -(2.0**21)


def channels(stretch: Stretch, room: int) -> tuple[Tensor, Tensor]:
    """The extra channels of the queries (B, Nq, runs) and of the keys (B, Nk, runs)."""
    mask = stretch.mask
    assert mask is not None
    differs = mask[:, :, 1:] != mask[:, :, :-1]
    if stretch.ring.causal:  # a difference among future keys does not matter
        differs = differs.tril(stretch.n_keys - stretch.n_queries - 1)
    run = F.pad(differs.any(1), (1, 0)).cumsum(-1)  # (B, Nk)
    runs = int(run.max()) + 1
    if runs > room:
        raise TamError(
            f"backend 'flash2' takes masks like padding and packed documents, with at most {room} "
            f"runs of keys that are masked alike, and this one has {runs}. Use backend 'sdpa'."
        )
    numbers = torch.arange(runs, device=run.device).repeat(len(run), 1)
    first_key = torch.searchsorted(run, numbers).clamp(max=stretch.n_keys - 1)
    hidden = ~mask.gather(2, first_key[:, None].expand(-1, stretch.n_queries, -1))
    mark = min(math.sqrt(-BURIED / stretch.scale), 2.0**15)
    batch, dtype = (len(stretch.q), -1, -1), stretch.q.dtype
    return (
        (hidden.to(dtype) * -mark).expand(batch),
        (F.one_hot(run, runs).to(dtype) * mark).expand(batch),
    )
