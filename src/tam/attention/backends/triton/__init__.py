"""The backend of fused Triton kernels, which take all stretches and merge them as they go.

plan       the stretches as sweeps: the numbers that a kernel needs of each
launch     runs the forward and backward kernels, under autograd
forward    the output
backward   the gradients
decode     one new token, with the keys split among many programs
route      inside a kernel: which tiles to visit, and their scores
tiles      inside a kernel: loading, turning and multiplying tiles
prepare    single passes before the main kernels: the gear's turn, and masks as bits
arguments  a plan in the form that kernels take
sizes      how large the tiles are
"""

from contextlib import nullcontext

import torch
from torch import Tensor

from tam.attention.backends.triton.plan import Plan
from tam.attention.geometry.problem import Problem
from tam.attention.geometry.stretches import Stretch
from tam.support.errors import TamError

MAX_WIDTH = 256


@torch.compiler.disable
def attend(problem: Problem, stretches: list[Stretch]) -> Tensor:
    from tam.attention.backends.triton import decode, launch  # these import the triton package

    if (width := problem.q.shape[-1]) > MAX_WIDTH:
        raise TamError(
            f"backend 'triton' takes platters of at most {MAX_WIDTH} channels, not {width}. "
            "Use backend 'sdpa'."
        )
    plan = Plan.of(problem, stretches)
    one_token = problem.n_queries == 1 and problem.key_positions is None
    # Triton launches on the current device, wherever the tensors lie.
    with torch.cuda.device(problem.q.device) if problem.q.is_cuda else nullcontext():
        if one_token and not problem.needs_grad and not problem.dropout:
            return decode.attend(plan)
        return launch.attend(plan.twisted())
