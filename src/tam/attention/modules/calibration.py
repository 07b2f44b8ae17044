"""Calibration: a learned correction of each head's scores for the far keys.

Far keys are many and crowded together, so a head's weights over them are flat and their total is
wrong. With N the log-sum-exp (LSE) of the scores of collar and anchors, a far score s becomes

    N + α · (s − N) + β + scale · (q L) · k

The lens L acts on the query as it was before its rotary position was applied. A head's output is
then `near + reach · (full − near)`, where `near` attends to collar and anchors alone. All of it
starts as no change. This module corrects the queries, and `merge.calibrated` does the rest.

Far queries stay in float32 in a half model. Scores such as Phi-2's are in the thousands, and α · s
less α · N would keep little but the rounding error of α · q.
"""

import torch
from torch import Tensor, nn

from tam.attention.geometry.problem import Correction
from tam.attention.geometry.rotary import turn


class Calibration(nn.Module):
    def __init__(self, heads: int, kv_heads: int, width: int) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.zeros(heads))
        self.offset = nn.Parameter(torch.zeros(heads))
        self.lens = nn.Parameter(torch.zeros(heads, width, width))
        self.reach = nn.Parameter(torch.ones(kv_heads))
        self.learns_reach = False  # only while heads are being chosen: those that are shut stay so

    def forward(self, q: Tensor, angles: Tensor | None) -> Correction:
        """For queries (B, H, Nq, E) that rotary positions have turned by `angles` (B, 1, Nq, r)."""
        reach = self.reach if self.learns_reach else self.reach.detach()
        sharpness = self.log_sharpness.exp()
        with torch.autocast(q.device.type, enabled=False):
            # Picking heads would stall a GPU, and costs more than it saves on one query.
            if torch.is_grad_enabled() or not q.is_cpu or q.shape[2] == 1 or reach.all():
                far_q = _corrected(q, angles, sharpness, self.lens)
            else:  # the other heads' far queries are never used
                heads = reach.repeat_interleave(len(sharpness) // len(reach)).nonzero()[:, 0]
                some = _corrected(q[:, heads], angles, sharpness[heads], self.lens[heads])
                far_q = q.to(some.dtype).index_copy(1, heads, some)
        return Correction(far_q, sharpness, self.offset, reach)

    def unapplied(self, q: Tensor) -> Correction:
        """For early queries. A cache still learns from it which heads read far."""
        return Correction(q, self.log_sharpness, self.offset, self.reach.detach())


def _corrected(q: Tensor, angles: Tensor | None, sharpness: Tensor, lens: Tensor) -> Tensor:
    exact = q.to(torch.promote_types(q.dtype, lens.dtype))
    unturned = exact if angles is None else turn(exact, -angles)
    change = unturned @ lens.to(exact.dtype)
    change = change if angles is None else turn(change, angles)
    return change.addcmul_(exact, sharpness[:, None, None])
