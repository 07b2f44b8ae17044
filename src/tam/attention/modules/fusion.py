"""Mixing the outputs of a group's platters. Each module maps (B, G, D, R, N, W) to the same."""

import torch
from torch import Tensor, nn

from tam.attention.config import TorusConfig


class LowRankFusion(nn.Module):
    """I + U Vᵀ across platters. U starts at zero, so this starts as the identity."""

    def __init__(self, depth: int, rank: int) -> None:
        super().__init__()
        self.u = nn.Parameter(torch.zeros(depth, rank))
        self.v = nn.Parameter(torch.randn(depth, rank) / depth**0.5)

    def forward(self, x: Tensor) -> Tensor:
        mixed = (self.u @ self.v.T) @ x.flatten(3).to(self.u.dtype)
        return x + mixed.view(x.shape).to(x.dtype)


class AttentionFusion(nn.Module):
    """Each token's platters attend to one another, through a gate that starts at zero."""

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.key = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.gate = nn.Parameter(torch.zeros(depth, 1))

    def forward(self, x: Tensor) -> Tensor:
        platters = x.movedim(2, -2).to(self.gate.dtype)  # (B, G, R, N, D, W)
        scores = (platters @ self.query) @ (platters @ self.key).mT * x.shape[-1] ** -0.5
        mixed = self.gate * (scores.softmax(-1) @ platters)
        return x + mixed.movedim(-2, 2).to(x.dtype)


class MeanFusion(nn.Module):
    """Every platter gets the mean."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(2, keepdim=True).expand_as(x)


def build_fusion(config: TorusConfig, width: int) -> nn.Module:
    """The fusion for resolved settings and platters of this width."""
    if config.depth == 1:
        return nn.Identity()
    if config.fusion_mode == "low_rank":
        assert config.fusion_rank is not None
        return LowRankFusion(config.depth, config.fusion_rank)
    if config.fusion_mode == "attention":
        return AttentionFusion(config.depth, width)
    return MeanFusion()
