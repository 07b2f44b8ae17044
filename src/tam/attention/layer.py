"""A whole layer of toroidal attention, for models that are built from scratch."""

import torch
from torch import Tensor, nn

from tam.attention.config import TorusConfig, check_bidirectional, platter_width, resolve
from tam.attention.long.cache import KVCache
from tam.attention.options import Options
from tam.attention.ring.platters import stack, unstack
from tam.attention.rotary import in_float64, rotate, usual_frequencies, whole_harmonics
from tam.attention.torus import Torus
from tam.support.errors import TamError, check_whole


class ToroidalAttention(nn.Module):
    """A whole layer: projections, rotary positions, twist, attention, fusion, output projection.

    Args:
        d_model: Width of the input and the output.
        n_heads: Query heads.
        config: The settings. None gives the defaults.
        causal: Hide later tokens.
        n_kv_heads: Key and value heads. None gives one for each query head.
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
        if not causal:
            check_bidirectional(self.config)
        width = platter_width(self.config, n_kv_heads, self.head_width)
        usual, period = usual_frequencies(width // 2), self.config.period or 0
        # A line has no ring to close. It keeps the usual frequencies, and so is a fair control.
        self.frequencies = whole_harmonics(usual, period) if self.config.wrap else usual

        self.q_proj = nn.Linear(d_model, d_model, bias=bias)
        self.k_proj = nn.Linear(d_model, n_kv_heads * self.head_width, bias=bias)
        self.v_proj = nn.Linear(d_model, n_kv_heads * self.head_width, bias=bias)
        self.torus = Torus(self.config, width, usual, (n_heads, n_kv_heads))
        self.out_proj = nn.Linear(d_model, d_model, bias=bias)

    def new_cache(self) -> KVCache:
        """Return an empty KV cache for `forward`, to read a text in pieces or a token at a time."""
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
        """Return q, k and v by head, with rotary positions, from position `start` on."""
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        frequencies = in_float64(self.frequencies, x.device)
        positions = torch.arange(start, start + x.shape[1], device=frequencies.device)
        angles = positions[:, None] * frequencies
        q, k = (
            unstack(rotate(stack(t, self.config, self.n_kv_heads), angles), self.config)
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
        # With none of these, keys move only by whole periods, which rotates them by nothing.
        moves_keys = config.collar or config.gear > 1 or config.calibrated
        options = Options(
            self.causal,
            mask,
            inv_freq=self.frequencies if moves_keys else None,
            dropout=self.dropout if self.training else 0.0,
        )
        out, weights = self.torus(q, k, v, options, past=cache, return_attention=return_attention)
        return self.out_proj(out.transpose(1, 2).flatten(2)), weights
