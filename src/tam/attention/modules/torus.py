"""`Torus`, which goes inside any attention layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tam.attention.cache.store import Past
from tam.attention.config import TorusConfig
from tam.attention.functional import build_problem, run_backend
from tam.attention.geometry.platters import unstack, weights_by_head
from tam.attention.geometry.problem import Choice, Problem
from tam.attention.geometry.rotary import twist_angles
from tam.attention.modules.calibration import Calibration
from tam.attention.modules.fusion import build_fusion
from tam.attention.modules.gate import Gate
from tam.attention.modules.scales import HeadScales
from tam.attention.modules.voter import Voter
from tam.attention.registry import require_features
from tam.attention.weights import edited, with_weights
from tam.support.errors import TamError

# Layers of one pass through a model share their sectors by this, if their settings are alike.
Ballot = dict[tuple[int, int, int], Tensor]


class Torus(nn.Module):
    """Twist, the operation, fusion and gate: all that lies between the projections.

    Only a calibration and a gate need `heads`, the numbers of query heads and of KV heads.

    Attributes:
        weights_hook: If set, it is shown the weights (B, G, D, R, Nq, D, Nk) after the softmax, and
            what it returns is used in their place. They are all held at once, so keep inputs short.
    """

    def __init__(
        self, config: TorusConfig, width: int, frequencies: Tensor, heads: tuple[int, int] = (1, 1)
    ) -> None:
        super().__init__()
        self.config = config
        self.twist = twist_angles(config, frequencies)
        self.fusion = build_fusion(config, width)
        self.calibration = Calibration(*heads, width) if config.calibrated else None
        self.voter = Voter(heads[1] * width) if config.votes else None
        self.gate = Gate(heads[0]) if config.gate else None
        self.scales = HeadScales(config.head_scales) if config.head_scales else nn.Identity()
        self.weights_hook: Callable[[Tensor], Tensor] | None = None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = True,
        mask: Tensor | None = None,
        scale: float | None = None,
        cap: float | None = None,
        inv_freq: Tensor | None = None,
        dropout: float = 0.0,
        return_attention: bool = False,
        turned_by: Tensor | None = None,
        key_positions: Tensor | None = None,
        past: Past | None = None,
        ballot: Ballot | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output (B, H, Nq, E) and, on request, token-level weights (B, H, Nq, Nk).

        `turned_by` (B or 1, Nq) is the rotary position of each query, if that is not its position
        among the keys. For `cap` and `key_positions`, see `Problem`. With a `past`, `k` and `v` are
        the new tokens' alone, while `mask` and `key_positions` cover all.
        """
        require_features(self.config.backend, cap is not None, dropout > 0)
        n_cached = 0 if past is None else past.length
        problem = build_problem(
            q, k, v, self.config,
            causal=causal, mask=mask, scale=scale, inv_freq=inv_freq,
            twist=self.twist, dropout=dropout, n_cached=n_cached,
        )  # fmt: skip
        problem.key_positions, problem.cap = key_positions, cap
        whole_mask, is_early = problem.mask, n_cached + problem.n_keys <= self.config.exact_length
        if self.calibration is not None and is_early:
            problem.correction = self.calibration.unapplied(q)
        elif self.calibration is not None and problem.q.numel():
            problem.correction = self.calibration(
                q.to(problem.q.dtype), _rotary_angles(problem, turned_by, n_cached)
            )
        if self.voter is not None:
            problem.marks = self.voter(v)
        if past is not None:
            if return_attention or self.weights_hook is not None:
                raise TamError("The bounded cache gives no attention weights. Read without it.")
            problem = past.join(problem)
        if self.config.sectors and not is_early and problem.q.numel():
            problem.choice = Choice(self._sectors(problem, whole_mask, ballot), whole_mask)
        weights = None
        if self.weights_hook is not None:
            out, weights = self._edited(problem, self.weights_hook)
            weights = weights_by_head(weights, self.config)
        elif return_attention:
            out, weights = self._with_weights(problem)
        elif self.gate is not None:
            out = self.gate(problem, partial(run_backend, config=self.config), self.fusion)
        else:
            out = self.fusion(run_backend(problem, self.config))
        if self.calibration is not None and torch.is_grad_enabled():
            # DDP waits for a gradient of every parameter, and some of these may have had no part.
            out = out + 0 * torch.stack([x.flatten()[0] for x in self.parameters()]).sum().to(
                out.dtype
            )
        return self.scales(unstack(out, self.config)), weights if return_attention else None

    def _sectors(self, problem: Problem, mask: Tensor | None, ballot: Ballot | None) -> Tensor:
        ballot, ring = {} if ballot is None else ballot, problem.ring
        alike = (ring.sectors, ring.sector_size, ring.sector_gap)
        if self.voter is not None and problem.marks is not None:
            ballot[alike] = self.voter.choose(problem, problem.marks, mask)
        if alike not in ballot:
            raise TamError("No layer has chosen sectors. Give the first that has them votes: true.")
        return ballot[alike]

    def _edited(self, problem: Problem, edit: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        if self.gate is not None:
            return self.gate.edited(problem, edit, self.fusion)
        out, weights = edited(problem, edit)
        return self.fusion(out), weights

    def _with_weights(self, problem: Problem) -> tuple[Tensor, Tensor]:
        by_head = partial(weights_by_head, config=self.config)
        if self.gate is not None:
            return self.gate.with_weights(problem, by_head, self.fusion)
        out, weights = with_weights(problem, by_head)
        return self.fusion(out), weights

    def extra_repr(self) -> str:
        return repr(self.config)


def _rotary_angles(problem: Problem, positions: Tensor | None, n_cached: int) -> Tensor | None:
    """(B or 1, 1, Nq, r)"""
    if problem.inv_freq is None:
        return None
    if positions is None:
        positions = problem.key_positions
    if positions is None:
        positions = torch.arange(n_cached + problem.n_keys)[None]
    positions = positions[:, -problem.n_queries :]
    return positions.to(problem.inv_freq.device)[:, None, :, None] * problem.inv_freq
