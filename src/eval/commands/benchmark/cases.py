"""What the benchmark times: a shape, a mode, and the contenders that compute it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from eval.commands.benchmark.settings import HEAD_WIDTH, HEADS, Mode
from tam.attention.config import Layout, TorusConfig
from tam.attention.functional import toroidal_attention
from tam.attention.registry import Backend, require
from tam.attention.ring.laps import Ring, Span
from tam.attention.ring.platters import stack, unstack
from tam.attention.rotary import usual_frequencies
from tam.hosts.extend import ANCHORS
from tam.support.errors import TamError

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

CONTENDERS = ("ordinary", "dense", *get_args(Backend))
MAX_DENSE_BYTES = 1.1e9


@dataclass(frozen=True)
class Case:
    """Causal attention with λ = 0.1. A window is on a line. A gear is as `tam.extend` sets it."""

    batch: int = 1
    length: int = 2048
    heads: int = HEADS
    head_width: int = HEAD_WIDTH
    depth: int = 4
    window: int | None = None
    layout: Layout = "heads"
    period: int = 2048
    gear: int = 1
    rotary: bool = False  # with rotary positions, each lap needs its own turn of the queries

    @property
    def name(self) -> str:
        shape = f"b{self.batch}_n{self.length}_h{self.heads}x{self.head_width}_d{self.depth}"
        window = f"_w{self.window}" if self.window else ""
        turns = f"_p{self.period}_g{self.gear}" if self.rotary else ""
        return f"{shape}_{self.layout}{window}{turns}"

    def config(self, backend: Backend = "sdpa") -> TorusConfig:
        config = TorusConfig(
            period=self.period,
            depth=self.depth,
            window_size=self.window,
            wrap=self.window is None,
            layout=self.layout,
            backend=backend,
        )
        if self.gear == 1:
            return config
        collar = self.period // 4
        return replace(config, lambda_distance=0, collar=collar, gear=self.gear, anchors=ANCHORS)

    def inputs(self, mode: Mode, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        rng = torch.Generator().manual_seed(0)
        return [
            torch.randn(self.batch, self.heads, n, self.head_width, generator=rng)
            .to(device, dtype)
            .requires_grad_(mode == "forward_backward")
            for n in (1 if mode == "decode" else self.length, self.length, self.length)
        ]


def contender(name: str, case: Case, q: Tensor) -> Attention:
    """The function to time. Raises `TamError`, with the reason, if it cannot run here."""
    if name == "ordinary":
        return partial(F.scaled_dot_product_attention, is_causal=q.shape[2] > 1)
    if name == "dense":
        return _dense(case, q)
    config = case.config(name)  # type: ignore[arg-type]
    require(config.backend, q.device, q.dtype)
    inv_freq = usual_frequencies(case.head_width // 2).to(q.device) if case.rotary else None
    return partial(toroidal_attention, config=config, inv_freq=inv_freq)


def _dense(case: Case, like: Tensor) -> Attention:
    """One SDPA call with an (N·D)² mask, which is built outside the timing and its memory."""
    config, n_q, n = case.config(), like.shape[2], case.length
    if (size := n_q * n * case.depth**2 * like.element_size()) > MAX_DENSE_BYTES:
        raise TamError(f"Its mask alone would take {size / 1e9:.1f} GB.")
    position = torch.arange(n, device=like.device)
    by_offset = Ring.of(config, causal=True).bias(
        position[-n_q:, None] - position, Span(0, n, 0), config.lambda_distance, torch.float32
    )
    platter = torch.arange(case.depth, device=like.device)
    by_platter = (platter[:, None] - platter).abs() * (-config.lambda_distance / case.depth)
    mask = (by_platter[:, None, :, None] + by_offset[:, None, :]).to(like.dtype)
    mask = mask.reshape(case.depth * n_q, case.depth * n)

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (stack(x, config, case.heads).flatten(2, 4) for x in tensors)
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return unstack(out.unflatten(2, (case.depth, 1, n_q)), config)

    return attend


def timed_call(attend: Attention, inputs: list[Tensor], mode: Mode) -> Callable[[], object]:
    if mode != "forward_backward":
        return lambda: attend(*inputs)
    grad = inputs[2].detach().clone()
    return lambda: torch.autograd.grad(attend(*inputs), inputs, grad)
