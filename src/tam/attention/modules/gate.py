"""The gate: each head blends the torus into the attention that it had before.

    out = own + g · (torus − own)

`own` is the same ring at depth 1 and λ 0, with no twist or fusion. Every g starts at zero, so
a conversion changes nothing until it is trained.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from tam.attention.geometry.problem import Problem
from tam.attention.weights import edited, with_weights


class Gate(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(heads))

    def forward(
        self, problem: Problem, attend: Callable[[Problem], Tensor], fusion: nn.Module
    ) -> Tensor:
        """(B, G, D, R, Nq, W). Only the groups with an open gate pay for the torus."""
        own = attend(without_torus(problem)).reshape(problem.q.shape)
        gates = self.weight.view(problem.q.shape[1:4])
        if gates.requires_grad and torch.is_grad_enabled():  # a shut gate has a gradient too
            return _blend(own, fusion(attend(problem)), gates)
        groups = gates.flatten(1).any(1).nonzero()[:, 0]
        if not len(groups):
            return own
        torus = fusion(attend(problem.regrouped(lambda x: x[:, groups])))
        return own.index_copy(1, groups, _blend(own[:, groups], torus, gates[groups]))

    def with_weights(
        self, problem: Problem, reduce: Callable[[Tensor], Tensor], fusion: nn.Module
    ) -> tuple[Tensor, Tensor]:
        """The output, and the blend of the weights that `reduce` has made (B, H, Nq, Nk)."""
        own, own_weights = with_weights(without_torus(problem), reduce)
        torus, weights = with_weights(problem, reduce)
        out = _blend(own.reshape(torus.shape), fusion(torus), self.weight.view(torus.shape[1:4]))
        return out, _blend(own_weights, weights, self.weight)

    def edited(
        self, problem: Problem, edit: Callable[[Tensor], Tensor], fusion: nn.Module
    ) -> tuple[Tensor, Tensor]:
        """The output and the blended weights (B, G, D, R, Nq, D, Nk), after `edit` changed those.

        What the edit adds to the output bypasses fusion, which belongs to one side of the blend.
        """
        own, own_weights = edited(without_torus(problem), lambda same: same)
        torus, weights = edited(problem, lambda same: same)
        gates = self.weight.view(torus.shape[1:4])
        own_platter = torch.eye(problem.depth).to(weights)[:, None, None, :, None]
        own_weights = own_weights.reshape(*weights.shape[:5], 1, -1) * own_platter
        weights = _blend(own_weights, weights, gates)
        changed = edit(weights)
        values = problem.v[:, :, :, 0].to(weights.dtype)
        added = torch.einsum("bgprisj,bgsje->bgprie", changed - weights, values)
        return _blend(own.reshape(torus.shape), fusion(torus), gates) + added.to(own.dtype), changed


def without_torus(problem: Problem) -> Problem:
    """Every KV head as a group of its own, with no penalty or twist."""
    apart = problem.regrouped(lambda x: x.flatten(1, 2)[:, :, None])
    return replace(apart, strength=0.0, twist=None)


def _blend(own: Tensor, torus: Tensor, gates: Tensor) -> Tensor:
    """`gates` has the axes that follow the batch."""
    gates = gates.view(*gates.shape, *[1] * (own.ndim - 1 - gates.ndim))
    return (own + gates * (torus - own)).to(own.dtype)
