"""Heads viewed as stacks of platters."""

from torch import Tensor

from tam.attention.config import TorusConfig


def stack(x: Tensor, config: TorusConfig, kv_heads: int) -> Tensor:
    """(B, H, N, E) as a view (B, G, D, R, N, W). Keys and values get R = 1."""
    if config.layout == "heads":
        return x.unflatten(1, (kv_heads // config.depth, config.depth, x.shape[1] // kv_heads))
    return x.unflatten(1, (kv_heads, -1)).unflatten(-1, (config.depth, -1)).movedim(-2, 2)


def unstack(x: Tensor, config: TorusConfig) -> Tensor:
    """(B, G, D, R, N, W) back to (B, H, N, E)."""
    if config.layout == "heads":
        return x.flatten(1, 3)
    return x.movedim(2, -2).flatten(-2).flatten(1, 2)


def weights_by_head(weights: Tensor, config: TorusConfig) -> Tensor:
    """Weights (B, G, D, R, Nq, D, Nk) as token-level weights (B, H, Nq, Nk)."""
    by_token = weights.sum(-2)
    if config.layout == "heads":
        return by_token.flatten(1, 3)
    return by_token.mean(2).flatten(1, 2)


def crossing_share(weights: Tensor) -> Tensor:
    """The share of weights (B, G, D, R, Nq, D, Nk) that goes to another platter's keys."""
    between = weights.sum((0, 1, 3, 4, 6))
    return 1 - between.trace() / between.sum()
