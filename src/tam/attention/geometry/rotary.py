"""Rotary planes: positions, whole harmonics, and the twist between platters.

Angles are float64 until their sine is taken, and are never module buffers: a cast to bfloat16
would round them, and the ring would no longer close.
"""

import math

import torch
from torch import Tensor

from tam.attention.config import TorusConfig
from tam.support.errors import TamError

BASE = 10000.0


def usual_frequencies(planes: int) -> Tensor:
    return BASE ** (-torch.arange(planes, dtype=torch.float64, device="cpu") / planes)


def whole_harmonics(frequencies: Tensor, period: int) -> Tensor:
    """Each frequency rounded to a whole number of turns per period."""
    one_turn = 2 * math.pi / period
    return (frequencies / one_turn).round() * one_turn


def twist_angles(config: TorusConfig, frequencies: Tensor) -> Tensor | None:
    """The turn of each platter in each plane, (D, r), or None where there is no twist."""
    depth, planes = config.depth, len(frequencies)
    if depth == 1 or config.pe == "none":
        return None
    omega = frequencies.to("cpu", torch.float64)
    phi = usual_frequencies(planes) ** (1 / (2 * depth))
    if config.pe == "orthogonal":
        if planes < 2:
            raise TamError(
                f"pe 'orthogonal' needs 2 rotary planes (4 channels) per platter, and there are "
                f"{planes}. Use wider platters, or pe 'standard' or 'none'."
            )
        phi = phi - (phi @ omega) / (omega @ omega) * omega
        phi = phi * (omega.norm() / phi.norm())
    platter = torch.arange(depth, dtype=torch.float64, device="cpu")
    return 2 * math.pi * platter[:, None] / depth * phi


def in_float64(angles: Tensor, device: torch.device) -> Tensor:
    """Angles in float64, on the device if it has float64 and on the CPU if not."""
    if device.type in ("cpu", "mps"):
        return angles.cpu().double()
    return angles.to(device, non_blocking=True).double()


def turn(x: Tensor, angles: Tensor) -> Tensor:
    """Turn channels m and m + r of `x` by `angles[..., m]`. Other dimensions broadcast."""
    planes = angles.shape[-1]
    exact = torch.promote_types(x.dtype, torch.float32)
    cos, sin = angles.cos().to(x.device, exact), angles.sin().to(x.device, exact)
    a, b, rest = x[..., :planes], x[..., planes : 2 * planes], x[..., 2 * planes :]
    if x.dtype == exact and not torch.is_grad_enabled():  # in place, with no temporaries
        out = x.expand(*torch.broadcast_tensors(a, cos)[0].shape[:-1], -1)
        out = out.clone(memory_format=torch.contiguous_format)
        out[..., :planes].mul_(cos).addcmul_(b, sin, value=-1)
        out[..., planes : 2 * planes].mul_(cos).addcmul_(a, sin)
        return out
    a, b = (a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)
    return torch.cat([a, b, rest.expand(*a.shape[:-1], -1)], dim=-1)


def to_gear(
    k: Tensor, positions: Tensor, gear: int, inv_freq: Tensor, back: bool = False
) -> Tensor:
    """Keys (…, K, W) turned from their `positions` (…, K) to their geared ones, or `back`."""
    steps = positions - positions // gear if back else positions // gear - positions
    return turn(k, steps.to(inv_freq.device)[..., None] * inv_freq)
