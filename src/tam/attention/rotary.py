"""Rotary positions: their frequencies, and rotating a query or key to another position.

Angles are float64 until their sine is taken, and are never module buffers: a cast to bfloat16
would round them, and the ring would no longer close. It closes if a shift by one period is a whole
number of turns at every frequency.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tam.support.devices import upload

BASE = 10000.0


def usual_frequencies(planes: int) -> Tensor:
    """Return RoPE's standard frequencies for so many pairs of channels."""
    return BASE ** (-torch.arange(planes, dtype=torch.float64, device="cpu") / planes)


def whole_harmonics(frequencies: Tensor, period: int) -> Tensor:
    """Round each frequency to a whole number of turns per period, so that the ring closes."""
    one_turn = 2 * math.pi / period
    return (frequencies / one_turn).round() * one_turn


def in_float64(angles: Tensor, device: torch.device) -> Tensor:
    """Return angles in float64, on the device if it has float64 and on the CPU if not."""
    return (angles.cpu() if device.type == "mps" else upload(angles, device)).double()


class Rotation:
    """The rotation of channels m and m + r by `angles[..., m]`, for tensors like `x`.

    Keep one to rotate many tensors by the same angles. Its results are in float32 or better.
    """

    def __init__(self, angles: Tensor, x: Tensor) -> None:
        exact, self.planes = torch.promote_types(x.dtype, torch.float32), angles.shape[-1]
        cos, self.sin = angles.cos().to(x.device, exact), angles.sin().to(x.device, exact)
        self.cos = F.pad(torch.cat([cos, cos], -1), (0, x.shape[-1] - 2 * self.planes), value=1)

    def __call__(self, x: Tensor) -> Tensor:
        r, sin = self.planes, self.sin
        a, b = x[..., :r], x[..., r : 2 * r]
        if x.requires_grad and torch.is_grad_enabled():
            cos = self.cos[..., :r]
            a, b = a * cos - b * sin, b * cos + a * sin
            return torch.cat([a, b, x[..., 2 * r :].to(a.dtype).expand(*a.shape[:-1], -1)], dim=-1)
        out = x * self.cos  # the rest works in place, with no temporaries
        out[..., :r].addcmul_(b, sin, value=-1)
        out[..., r : 2 * r].addcmul_(a, sin)
        return out


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate channels m and m + r of `x` by `angles[..., m]`. Other dimensions broadcast."""
    return Rotation(angles, x)(x).to(x.dtype)


def move(x: Tensor, steps: Tensor, inv_freq: Tensor | None) -> Tensor:
    """Rotate tokens (…, N, E) as if each lay `steps` (…, N) positions later in the text."""
    if inv_freq is None:
        return x
    return rotate(x, upload(steps, inv_freq.device)[..., None] * inv_freq)
