"""The default backend, on PyTorch's fused kernels. It picks the cheapest route for each stretch.

decode   One new token.
whole    The stacked ring over all its keys, in the calls that `tiles` lays out.
laps     Any other stretch, such as a local window or keys at grouped positions.
"""

import torch.nn.functional as F

from tam.attention.backends import chunked, kernel
from tam.attention.backends.sdpa import decode, laps, whole
from tam.attention.geometry.stretches import Stretch
from tam.attention.merge import Attended


def attend(stretch: Stretch) -> Attended:
    if _is_ordinary(stretch):
        return _ordinary(stretch)
    if stretch.dropout or stretch.cap or not kernel.exists_for(stretch.q):
        # As in PyTorch's own SDPA, what no fused kernel computes is written out.
        return chunked.attend(stretch)
    if stretch.n_queries == 1 and not stretch.needs_grad:
        return decode.attend(stretch)
    return (whole if stretch.is_whole else laps).attend(stretch.twisted())


def _is_ordinary(stretch: Stretch) -> bool:
    """True where the torus changes nothing, so that a control is the host, bit for bit."""
    ring, reach = stretch.ring, stretch.n_keys - 1
    one_lap = not ring.wrap or stretch.inv_freq is None or (ring.causal and reach < ring.period)
    return (
        stretch.is_whole
        and stretch.depth == 1
        and stretch.strength == 0
        and stretch.mask is None
        and stretch.cap is None
        and stretch.n_queries in (1, stretch.n_keys)
        and not 0 <= ring.window < reach
        and one_lap
    )


def _ordinary(stretch: Stretch) -> Attended:
    q, k, v = (x.flatten(1, 3) for x in (stretch.q, stretch.k, stretch.v))
    out = F.scaled_dot_product_attention(
        q,
        k,
        v,
        dropout_p=stretch.dropout,
        is_causal=stretch.ring.causal and stretch.n_queries > 1,
        scale=stretch.scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return Attended(out.unflatten(1, stretch.q.shape[1:4]), out.new_empty(0))  # no LSE is needed
