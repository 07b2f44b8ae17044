"""The modules: `Torus`, which goes inside any attention layer, and a whole layer built on it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tam.attention.backends import chunked
from tam.attention.cache import KVCache, Past
from tam.attention.calibration import Calibration
from tam.attention.config import TorusConfig, platter_width, resolve
from tam.attention.functional import build_problem, run_backend
from tam.attention.fusion import build_fusion
from tam.attention.gate import Gate
from tam.attention.geometry import Ring
from tam.attention.platters import stack, unstack, weights_by_head
from tam.attention.positions import (
    in_float64,
    turn,
    twist_angles,
    usual_frequencies,
    whole_harmonics,
)
from tam.attention.problem import Problem
from tam.attention.registry import BACKENDS
from tam.attention.scales import HeadScales
from tam.support.errors import TamError, check_whole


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
    ) -> tuple[Tensor, Tensor | None]:
        """The output (B, H, Nq, E) and, on request, token-level weights (B, H, Nq, Nk).

        `turned_by` (B or 1, Nq) is the rotary position of each query, if that is not its position
        among the keys. For `cap` and `key_positions`, see `Problem`. With a `past`, `k` and `v` are
        the new tokens' alone, while `mask` and `key_positions` cover all.
        """
        if cap is not None and not BACKENDS[self.config.backend].takes_cap:
            raise TamError(
                f"This host caps its attention scores, which backend {self.config.backend!r} "
                "cannot. Use backend 'sdpa'."
            )
        n_cached = 0 if past is None else past.length
        problem = build_problem(
            q, k, v, self.config,
            causal=causal, mask=mask, scale=scale, inv_freq=inv_freq,
            twist=self.twist, dropout=dropout, n_cached=n_cached,
        )  # fmt: skip
        problem.key_positions, problem.cap = key_positions, cap
        if self.calibration is not None and problem.q.numel():
            problem.correction = self.calibration(
                q.to(problem.q.dtype), _rotary_angles(problem, turned_by, n_cached)
            )
        if past is not None:
            if return_attention or self.weights_hook is not None:
                raise TamError("The bounded cache gives no attention weights. Read without it.")
            problem = past.join(problem)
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
        return self.scales(unstack(out, self.config)), weights if return_attention else None

    def _edited(self, problem: Problem, edit: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        if self.gate is not None:
            return self.gate.edited(problem, edit, self.fusion)
        out, weights = chunked.attend_edited(problem, edit)
        return self.fusion(out), weights

    def _with_weights(self, problem: Problem) -> tuple[Tensor, Tensor]:
        by_head = partial(weights_by_head, config=self.config)
        if self.gate is not None:
            return self.gate.with_weights(problem, by_head, self.fusion)
        out, weights = chunked.attend_with_weights(problem, by_head)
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


class ToroidalAttention(nn.Module):
    """A whole layer: projections, rotary positions, twist, attention, fusion, output projection.

    Args:
        d_model: Width of the input and the output.
        n_heads: Query heads.
        config: The torus. None: the defaults.
        causal: Hide later tokens.
        n_kv_heads: Key and value heads. None: one per query head.
        dropout: Dropout on the attention weights while training.
        bias: Give the projections a bias.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        config: TorusConfig | None = None,
        *,
        causal: bool = True,
        n_kv_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        n_kv_heads = n_heads if n_kv_heads is None else n_kv_heads
        for name, value in (("d_model", d_model), ("n_heads", n_heads), ("n_kv_heads", n_kv_heads)):
            check_whole(name, value)
        if d_model % n_heads:
            raise TamError(f"n_heads {n_heads} must divide d_model {d_model}.")
        if n_heads % n_kv_heads:
            raise TamError(f"n_kv_heads {n_kv_heads} must divide n_heads {n_heads}.")
        if not 0 <= dropout < 1:
            raise TamError(f"dropout must be at least 0 and below 1, not {dropout}.")

        self.config = resolve(config or TorusConfig())
        self.causal, self.dropout = causal, dropout
        self.n_kv_heads, self.head_width = n_kv_heads, d_model // n_heads
        ring = Ring.of(self.config, causal)
        width = platter_width(self.config, n_kv_heads, self.head_width)
        usual = usual_frequencies(width // 2)
        # A line has no ring to close. It keeps the usual frequencies, and so is a fair control.
        self.frequencies = whole_harmonics(usual, ring.period) if ring.wrap else usual

        self.q_proj = nn.Linear(d_model, d_model, bias=bias)
        self.k_proj = nn.Linear(d_model, n_kv_heads * self.head_width, bias=bias)
        self.v_proj = nn.Linear(d_model, n_kv_heads * self.head_width, bias=bias)
        self.torus = Torus(self.config, width, usual, (n_heads, n_kv_heads))
        self.out_proj = nn.Linear(d_model, d_model, bias=bias)

    def new_cache(self) -> KVCache:
        """An empty KV cache for `forward`, to read a text in pieces or a token at a time."""
        if not self.causal:
            raise TamError("A cache is for causal attention: here later tokens change the past.")
        return KVCache(self.config)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        return_attention: bool = False,
        cache: KVCache | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Attend over `x` (B, N, d_model).

        `mask` is boolean and broadcasts to (B, 1, N, N); True means visible. `return_attention`
        adds the weights (B, H, N, N), before dropout, whose rows sum to 1. With a `cache`, `x`
        follows the tokens in it, and the mask's last axis covers those too.
        """
        if x.ndim != 3 or x.shape[-1] != self.q_proj.in_features:
            raise TamError(f"x must be (B, N, {self.q_proj.in_features}), not {tuple(x.shape)}.")
        q, k, v = self._project(x, 0 if cache is None else cache.length)
        out, weights = self._attend(q, k, v, mask, return_attention, cache)
        return out if weights is None else (out, weights)

    def _project(self, x: Tensor, start: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v by head, for tokens from position `start` on."""
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        frequencies = in_float64(self.frequencies, x.device)
        positions = torch.arange(start, start + x.shape[1], device=frequencies.device)
        angles = positions[:, None] * frequencies
        q, k = (
            unstack(turn(stack(t, self.config, self.n_kv_heads), angles), self.config)
            for t in (q, k)
        )
        return q, k, v

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        return_attention: bool = False,
        cache: KVCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        config = self.config
        # Else keys move only by laps of a whole period, which whole harmonics do not notice.
        turns = config.collar or config.gear > 1 or config.calibrated
        out, weights = self.torus(
            q,
            k,
            v,
            causal=self.causal,
            mask=mask,
            inv_freq=self.frequencies if turns else None,
            dropout=self.dropout if self.training else 0.0,
            return_attention=return_attention,
            past=cache,
        )
        return self.out_proj(out.transpose(1, 2).flatten(2)), weights
