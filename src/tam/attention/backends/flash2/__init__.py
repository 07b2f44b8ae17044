"""The backend on FlashAttention-2, which attends to a band of offsets.

A whole ring is a few bands, and a collar is one. So are keys beyond the collar, once they and the
queries are rotated to their places, as long as they lie in one lap with no penalty or window. That
holds for an extended model up to twice its length. Otherwise their bias is a staircase, which
flash-attn cannot take, and the stretch goes to backend sdpa.
"""

from dataclasses import replace

import torch

from tam.attention.backends import sdpa
from tam.attention.backends.flash2.bands import BandCall, bands_of, calls_for, over
from tam.attention.geometry.stretches import UNLIMITED, Stretch
from tam.attention.merge import Attended, end_to_end, unattended
from tam.support.devices import upload
from tam.support.internals import flash


@torch.compiler.disable
def attend(stretch: Stretch) -> Attended:
    if stretch.is_whole or (stretch.furthest < UNLIMITED and len(stretch.members) == UNLIMITED):
        return over(stretch, calls_for(stretch, bands_of(stretch)))
    is_flat = not stretch.strength and stretch.ring.window < 0 and not stretch.dropout
    if is_flat and stretch.furthest == UNLIMITED and len(stretch.spans()) == 1:
        return _in_one_lap(stretch)
    return sdpa.attend(stretch)


def _in_one_lap(stretch: Stretch) -> Attended:
    """The first queries see these keys as causal attention does, and the later ones see all."""
    q, mask = stretch.rotated_queries(slice(None), stretch.spans()[0].shift), stretch.mask
    members = [(stretch.members.start, stretch.members.stop - 1)]
    if not (is_member := stretch.key_at.inside(members)).all():
        is_member = upload(is_member[:, None], q.device).expand(-1, stretch.n_queries, -1)
        mask = is_member if mask is None else mask & is_member
    no_bias = q.new_zeros(stretch.depth, 1, dtype=torch.float32)

    def part(rows: slice, causal: bool) -> Attended:
        own = replace(
            stretch, q=q[..., rows, :], mask=None if mask is None else mask[:, rows],
            ring=stretch.ring._replace(causal=causal),
        )  # fmt: skip
        options = flash.Options(stretch.scale, 0.0, -1, 0 if causal else -1, None)
        return over(own, [BandCall(slice(None), slice(None), 0, no_bias, options)])

    if stretch.is_cached:
        return part(slice(None), causal=False)
    first = stretch.key_at.starts[0] + stretch.nearest - stretch.query_at.starts[0]
    start, stop = max(0, first), max(0, first + stretch.n_keys)
    parts = [unattended(q[..., :start, :])]
    if start < stop:
        parts.append(part(slice(start, stop), causal=True))
    if stop < stretch.n_queries:
        parts.append(part(slice(stop, None), causal=False))
    return end_to_end(parts)
