"""The operation on FlashAttention-2. Shapes: see `platters.py`."""

from functools import cache

import torch
from torch import Tensor

from tam.attention.backends import chunked, flash_gear, selfcheck
from tam.attention.backends.flash_bands import bands_of, calls_for, over
from tam.attention.problem import Problem
from tam.attention.registry import require


@torch.compiler.disable
def attend(problem: Problem) -> Tensor:
    _self_check(problem.q.device, problem.q.dtype)
    return _attend(problem)


def _attend(problem: Problem) -> Tensor:
    if not problem.is_geared:
        return over(problem, calls_for(problem, bands_of(problem)))[0]
    # As in backend sdpa, dropout in gear is written out.
    return chunked.attend(problem) if problem.dropout else flash_gear.attend(problem.twisted())


@cache
def _self_check(device: torch.device, dtype: torch.dtype) -> None:
    require("flash2", device, dtype)
    selfcheck.check(
        "flash2", _attend, device, dtype, "The installed flash-attn does not act as 2.8 does."
    )
