"""How large the kernels' tiles are: chosen from the compiler's figures, and not by timing.

Shared memory stays within the 99 KB of the smallest Ampere cards, and the loops over the interior
tiles of an extended model keep all that they need in registers.
"""

from typing import NamedTuple

import torch

from tam.attention.backends.triton_arguments import Call
from tam.attention.backends.triton_plan import Plan


class Tiling(NamedTuple):
    HELD: int  # tokens that a program holds
    TILE: int  # tokens that it streams at a time: at most 64, a mask's word
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


class Tilings(NamedTuple):
    forward: Tiling
    query_gradients: Tiling
    key_gradients: Tiling


# By the greatest size of a token, in bytes.
TILINGS = {
    128: Tilings(Tiling(128, 64, 8, 3, 128), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
    192: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 2), Tiling(128, 32, 8, 2)),
    256: Tilings(Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 8, 2)),
    512: Tilings(Tiling(64, 16, 8, 2), Tiling(32, 16, 8, 1), Tiling(32, 16, 8, 1)),
    1024: Tilings(Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1)),
}


def tilings(plan: Plan, call: Call, dtype: torch.dtype) -> Tilings:
    size = sum(slab.value for slab in call.channels.SLABS) * dtype.itemsize
    if dtype == torch.float32:  # each operand is held as two TF32 halves
        size = min(2 * size, max(TILINGS))
    chosen = next(row for limit, row in TILINGS.items() if size <= limit)
    problem = plan.problem
    extras = problem.strength or problem.dropout or problem.mask is not None or call.LISTED.value
    if extras or any(sweep.laps for sweep in plan.sweeps):  # each takes registers for every score
        leaner = chosen.forward._replace(TILE=min(32, chosen.forward.TILE), maxnreg=None)
        return chosen._replace(forward=leaner)
    return chosen
