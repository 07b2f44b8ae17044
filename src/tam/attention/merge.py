"""Joining attention over separate keys into one softmax, by their log-sum-exp (LSE)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tam.attention.geometry.problem import Correction, Groups

NO_KEYS = -1e30  # stands for an LSE of −∞, which would give NaN gradients


class Attended(NamedTuple):
    """Of queries over some keys. One that saw no key has zeros and `NO_KEYS`."""

    out: Tensor  # (B, G, D, R, Nq, W)
    lse: Tensor  # (B, G, D, R, Nq), in float32 or better


def unattended(q: Tensor) -> Attended:
    out = (q * 0).to(torch.promote_types(q.dtype, torch.float32))
    return Attended(out, out.new_full(q.shape[:-1], NO_KEYS))


def merged(parts: Sequence[Attended]) -> Attended:
    out, lse = parts[0]
    for other, other_lse in parts[1:]:
        share = torch.sigmoid(other_lse - lse)[..., None]
        out = torch.lerp(out.to(lse.dtype), other.to(lse.dtype), share)
        lse = torch.logaddexp(lse, other_lse)
    return Attended(out, lse)


def end_to_end(parts: Sequence[Attended]) -> Attended:
    """Of consecutive queries."""
    if len(parts) == 1:
        return parts[0]
    return Attended(torch.cat([x.out for x in parts], -2), torch.cat([x.lse for x in parts], -1))


def calibrated(near: Attended, far: Attended, groups: Groups, correction: Correction) -> Tensor:
    """The output, from that over the near keys and that of `groups` over the far keys."""
    near_out, far_out, far_lse = near.out.to(near.lse.dtype), far.out.to(far.lse.dtype), far.lse
    if isinstance(groups, Tensor):
        far_out = torch.zeros_like(near_out).index_copy(1, groups, far_out)
        far_lse = torch.full_like(near.lse, NO_KEYS).index_copy(1, groups, far_lse)
    heads = (*near.lse.shape[1:4], 1)
    sharpness, offset = correction.sharpness.view(heads), correction.offset.view(heads)
    far_weight = torch.sigmoid(far_lse - sharpness * near.lse + offset)
    far_weight = far_weight * correction.reach.view(*heads[:2], 1, 1)
    return torch.lerp(near_out, far_out, far_weight[..., None])
