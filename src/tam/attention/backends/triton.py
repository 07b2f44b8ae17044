"""The operation as fused Triton kernels. Only its first use imports the triton package.

triton_plan       cuts a problem into sweeps: one set of queries over one set of keys
triton_launch     runs the forward and backward kernels, under autograd
triton_forward    the output
triton_backward   the gradients
triton_decode     one new token, with the keys split among many programs
triton_route      inside a kernel: which tiles to visit, and their scores
triton_tiles      inside a kernel: loading, turning and multiplying tiles
triton_prepare    single passes before the main kernels: the gear's turn, and masks as bits
triton_arguments  a plan in the form that kernels take
triton_sizes      how large the tiles are
"""

from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from tam.attention.backends import selfcheck
from tam.attention.problem import Problem
from tam.attention.registry import require
from tam.support.errors import TamError

MAX_WIDTH = 256


@torch.compiler.disable
def attend(problem: Problem) -> Tensor:
    if (width := problem.q.shape[-1]) > MAX_WIDTH:
        raise TamError(
            f"backend 'triton' takes platters of at most {MAX_WIDTH} channels, not {width}. "
            "Use backend 'sdpa'."
        )
    _self_check(problem.q.device, problem.q.dtype)
    return _attend(problem)


def _attend(problem: Problem) -> Tensor:
    from tam.attention.backends import triton_decode, triton_launch

    one_token = problem.n_queries == 1 and problem.key_positions is None
    # Triton launches on the current device, wherever the tensors lie.
    with torch.cuda.device(problem.q.device) if problem.q.is_cuda else nullcontext():
        if one_token and not problem.needs_grad and not problem.dropout:
            return triton_decode.attend(problem)
        return triton_launch.attend(problem.twisted())


@cache
def _self_check(device: torch.device, dtype: torch.dtype) -> None:
    require("triton", device, dtype)
    selfcheck.check(
        "triton",
        _attend,
        device,
        dtype,
        "Its kernels are not reliable with this Triton and device.",
    )
