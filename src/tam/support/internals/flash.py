"""Wraps flash-attn's private operators. Tensors are (B, N, heads, width), as it expects.

Its public function gives no gradient to the LSE and takes no merged LSE in backward, so this calls
the two operators under it.
"""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

MAX_WIDTH = 256


class Options(NamedTuple):
    scale: float
    dropout: float
    left: int  # the window around the bottom-right diagonal; −1 is unlimited
    right: int
    slopes: Tensor | None  # per query head, times −|distance from the diagonal|


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the log-sum-exp (B, heads, Nq), and the RNG state that replays dropout."""
    out, lse, _, rng_state = _interface()._flash_attn_forward(
        q, k, v, return_softmax=False, **_keywords(options)
    )
    return out, lse, rng_state


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    _interface()._flash_attn_backward(
        grad, q, k, v, out, lse.contiguous(), dq, dk, dv,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        rng_state=rng_state,
        **_keywords(options),
    )  # fmt: skip
    return dq, dk, dv


def _keywords(options: Options) -> dict[str, object]:
    return {
        "dropout_p": options.dropout,
        "softmax_scale": options.scale,
        "causal": False,  # a right window of 0 says the same
        "window_size_left": options.left,
        "window_size_right": options.right,
        "softcap": 0.0,
        "alibi_slopes": options.slopes,
    }


def _interface() -> ModuleType:
    return import_module("flash_attn.flash_attn_interface")
