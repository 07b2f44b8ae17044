"""Choosing the KV heads that read far, by training each one's reach under a penalty."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tam.attention.modules.calibration import Calibration


class HeadChoice:
    """Heads that are shut when it begins stay shut."""

    def __init__(self, calibrations: Sequence[Calibration], far_share: float) -> None:
        self.calibrations, self.far_share = calibrations, far_share
        self.open = [calibration.reach.detach() > 0 for calibration in calibrations]

    @property
    def mean_reach(self) -> Tensor:
        return torch.cat([calibration.reach for calibration in self.calibrations]).mean()

    def learn(self, learns: bool) -> None:
        for calibration in self.calibrations:
            calibration.learns_reach = learns

    def bound(self) -> None:
        for calibration, may_read in zip(self.calibrations, self.open, strict=True):
            calibration.reach.data.clamp_(0, 1).mul_(may_read.to(calibration.reach))

    def settle(self, adam_state: Mapping[Tensor, Any]) -> None:
        """Open the top share fully, and shut the others."""
        reaches: list[Tensor] = [calibration.reach for calibration in self.calibrations]
        # Heads that tie at 0 or at 1 are told apart by how hard the loss pulls them up.
        push = torch.cat([adam_state[reach]["exp_avg"] for reach in reaches])
        was_shut = ~torch.cat(self.open).cpu()
        order = np.lexsort((push.cpu(), -torch.cat(reaches).detach().cpu(), was_shut))
        kept = torch.zeros(len(order))
        kept[order[: max(1, round(self.far_share * len(order)))]] = 1
        for reach, chosen in zip(reaches, kept.chunk(len(reaches)), strict=True):
            reach.data.copy_(chosen)


def open_share(saved: Mapping[str, Tensor]) -> float:
    """The share of KV heads that read far in a saved calibration. With none, all do."""
    reaches = [x for name, x in saved.items() if name.endswith(".reach")]
    return float((torch.cat(reaches) > 0).float().mean()) if reaches else 1.0
