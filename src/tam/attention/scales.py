"""Learned scales on the heads' outputs: a control model trains them in place of a torus."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class HeadScales(nn.Module):
    """It has `count` parameters, which start at values that change nothing.

    The first H scale a whole head each. Any more are dealt out to the heads in turn, and scale
    single channels.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count))

    def forward(self, x: Tensor) -> Tensor:
        """Scale the heads' outputs (B, H, N, E)."""
        heads, width = x.shape[1], x.shape[3]
        whole, rest = self.weight[:heads], self.weight[heads:]
        whole = F.pad(whole, (0, heads - len(whole)))
        rest = F.pad(rest, (0, -len(rest) % (heads * width))).view(-1, width, heads).sum(0)
        return (x * (1 + whole + rest).T[:, None]).to(x.dtype)
