"""The operation: stack heads into platters, cut the keys into stretches, score each, and merge."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tam.attention.backends import first_use
from tam.attention.config import TorusConfig, platter_width
from tam.attention.geometry.early import by_position
from tam.attention.geometry.platters import stack, unstack
from tam.attention.geometry.problem import Problem
from tam.attention.geometry.ring import Ring
from tam.attention.geometry.rotary import in_float64
from tam.attention.geometry.stretches import Stretch, stretches_of
from tam.attention.merge import Attended, calibrated, merged, unattended
from tam.attention.registry import BACKENDS, Backend
from tam.attention.sectors import reading
from tam.support.errors import TamError

ATTEND = {name: import_module(f"tam.attention.backends.{name}").attend for name in BACKENDS}


def toroidal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: TorusConfig,
    *,
    causal: bool = True,
    mask: Tensor | None = None,
    scale: float | None = None,
    inv_freq: Tensor | None = None,
) -> Tensor:
    """Attention over a stack of rings, without twist or fusion.

    Args:
        q: Queries (B, H, Nq, E) for the last Nq positions, with rotary positions applied.
        k: Keys (B, Hkv, Nk, E), likewise. Consecutive query heads share a KV head.
        v: Values (B, Hkv, Nk, E).
        config: The torus.
        causal: Hide keys after the query.
        mask: Boolean, broadcasts to (B, 1, Nq, Nk). True means visible.
        scale: Factor on q · k. None: one over the square root of a platter's width.
        inv_freq: The rotary frequencies, by which a key more than one period back is brought to
            its wrapped offset. None leaves it where it is.

    Returns:
        (B, H, Nq, E). A query that sees no key gives zeros.
    """
    for name in ("calibrated", "gate", "head_scales"):
        if getattr(config, name):
            raise TamError(f"{name} needs parameters. Use ToroidalAttention, or a converted model.")
    problem = build_problem(
        q, k, v, config, causal=causal, mask=mask, scale=scale, inv_freq=inv_freq
    )
    return unstack(run_backend(problem, config), config)


def run_backend(problem: Problem, config: TorusConfig) -> Tensor:
    """The stacked output (B, G, D, R, Nq, W), from the backend that the settings name."""
    if problem.q.numel() == 0 or problem.n_keys == 0:
        return problem.q * 0
    if BACKENDS[config.backend].cuda:
        first_use.check(config.backend, attend, problem.q.device, problem.q.dtype)
    with torch.autocast(problem.q.device.type, enabled=False):
        return by_position(problem, partial(attend, backend=config.backend))


def attend(problem: Problem, backend: Backend) -> Tensor:
    needs, dtype = BACKENDS[backend], problem.q.dtype
    if needs.fused:
        if problem.far_queries.dtype != dtype:  # one kernel has one dtype
            problem = problem.regrouped(partial(Tensor.to, dtype=problem.far_queries.dtype))
        return ATTEND[backend](problem, stretches_of(problem)).to(dtype)

    def score(stretch: Stretch) -> Attended:
        own = stretch.q.dtype  # float32 for calibrated far queries, which a half backend hands on
        if stretch.k.dtype != own:
            stretch = replace(stretch, k=stretch.k.to(own), v=stretch.v.to(own))
        kernel = ATTEND["sdpa" if needs.half and own != dtype else backend]
        if stretch.is_far and problem.correction and problem.needs_grad and stretch.cap is None:
            turned = 0 if problem.inv_freq is None else 2 * len(problem.inv_freq)
            return _centred(kernel, stretch, turned)
        return kernel(stretch if needs.twists else stretch.twisted())

    stretches = stretches_of(problem)
    if not problem.is_geared:
        return score(stretches[0]).out.to(dtype)
    return _in_stretches(problem, stretches, score).to(dtype)


def _centred(kernel: Callable[[Stretch], Attended], stretch: Stretch, turned: int) -> Attended:
    """Score keys less what they share in the channels after the first `turned`, and add it back.

    With scores in the thousands, even float32's rounding would swamp the gradient of α.
    """
    shared = F.pad(stretch.k.detach()[..., :1, turned:], (turned, 0))
    out, lse = kernel(replace(stretch, k=stretch.k - shared))
    return Attended(out, lse + stretch.scale * (stretch.q * shared).sum(-1))


@torch.compiler.disable
def _in_stretches(
    problem: Problem, stretches: list[Stretch], score: Callable[[Stretch], Attended]
) -> Tensor:
    groups = problem.groups_reading_far()

    def scored(is_far: bool) -> list[Attended]:
        if is_far and problem.choice is not None:
            return [reading.attend(problem, groups, score)]
        return [score(part) for x in stretches if x.is_far == is_far for part in x.ready(groups)]

    near = scored(False)
    if problem.needs_grad and problem.correction is not None:
        # Autograd would keep a float32 copy of the far keys, in every layer. The argument tells
        # `checkpoint` on which device to replay dropout.
        far = checkpoint(lambda _: scored(True), problem.q, use_reentrant=False)
    else:
        far = scored(True)
    if problem.correction is None:
        return merged(near + far or [unattended(problem.q)]).out
    near, far = near or [unattended(problem.q)], far or [unattended(problem.far_queries[:, groups])]
    return calibrated(merged(near), merged(far), groups, problem.correction)


def build_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: TorusConfig,
    *,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
    inv_freq: Tensor | None,
    twist: Tensor | None = None,
    dropout: float = 0.0,
    n_cached: int = 0,
) -> Problem:
    """The mask also covers the `n_cached` keys before `k`, which a cache has yet to add."""
    _check_shapes(q, k, v)
    kv_heads = k.shape[1]
    width = platter_width(config, kv_heads, q.shape[-1])
    if inv_freq is not None:
        inv_freq = torch.as_tensor(inv_freq).detach()
        if inv_freq.ndim != 1 or 2 * len(inv_freq) > width:
            raise TamError(
                f"inv_freq of shape {tuple(inv_freq.shape)} does not fit platters of {width} "
                f"channels. Pass a vector of at most {width // 2} frequencies."
            )
    dtype = _common_dtype(q, k, v)
    return Problem(
        q=stack(q.to(dtype), config, kv_heads),
        k=stack(k.to(dtype), config, kv_heads),
        v=stack(v.to(dtype), config, kv_heads),
        ring=Ring.of(config, causal),
        strength=float(config.lambda_distance),
        scale=width**-0.5 if scale is None else float(scale),
        mask=None if mask is None else _token_mask(mask, q, n_cached + k.shape[2]),
        inv_freq=None if inv_freq is None else in_float64(inv_freq, q.device),
        twist=None if twist is None else in_float64(twist, q.device),
        dropout=dropout,
    )


def _common_dtype(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """Under autocast, rotary positions can leave q and k in float32 while v is half."""
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(q.device.type):
        return torch.get_autocast_dtype(q.device.type)
    return dtype


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    fits = (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    )
    if not fits:
        raise TamError(
            "q must be (B, H, Nq, E), and k and v (B, Hkv, Nk, E) with Hkv dividing H; got "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    if q.shape[2] > k.shape[2]:
        raise TamError(
            f"Queries are the last positions among the keys, so {q.shape[2]} queries need at "
            f"least as many keys, not {k.shape[2]}."
        )


def _token_mask(mask: Tensor, q: Tensor, n_keys: int) -> Tensor:
    """The mask as a view (B or 1, Nq, Nk)."""
    if mask.dtype != torch.bool:
        raise TamError(f"mask must be boolean (True means visible), not {mask.dtype}.")
    full = (q.shape[0], 1, q.shape[2], n_keys)
    shape = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if mask.ndim > 4 or any(n not in (1, want) for n, want in zip(shape, full, strict=True)):
        raise TamError(
            f"mask of shape {tuple(mask.shape)} does not broadcast to (B, 1, Nq, Nk) = {full}. "
            "For padding of shape (B, Nk), pass mask[:, None, None, :]."
        )
    return mask.view(shape)[:, 0].expand(-1, *full[2:])
