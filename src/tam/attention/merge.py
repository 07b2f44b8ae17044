"""Joining attention over separate sets of keys into one softmax, by their log-sum-exp (LSE)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NO_KEYS = -1e30  # stands for an LSE of −∞, which would give NaN gradients


class Attended(NamedTuple):
    """The result of attending to some keys. A query that saw none has zeros and `NO_KEYS`."""

    out: Tensor  # (…, Nq, W)
    lse: Tensor  # (…, Nq): the LSE of the scores, in float32 or better


def unattended(q: Tensor) -> Attended:
    """Return the result of queries that see no key."""
    out = (q * 0).to(torch.promote_types(q.dtype, torch.float32))
    return Attended(out, out.new_full(q.shape[:-1], NO_KEYS))


def merged(parts: Sequence[Attended]) -> Attended:
    """Return the result of one softmax over all the parts' keys."""
    out, lse = parts[0]
    for other, other_lse in parts[1:]:
        share = torch.sigmoid(other_lse - lse)[..., None]
        out = torch.lerp(out.to(lse.dtype), other.to(lse.dtype), share)
        lse = torch.logaddexp(lse, other_lse)
    return Attended(out, lse)


def end_to_end(parts: Sequence[Attended]) -> Attended:
    """Concatenate the results of consecutive runs of queries."""
    if len(parts) == 1:
        return parts[0]
    return Attended(torch.cat([x.out for x in parts], -2), torch.cat([x.lse for x in parts], -1))
