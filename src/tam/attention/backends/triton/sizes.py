"""How large the kernels' tiles are: chosen from the compiler's figures, and not by timing.

Shared memory stays within the 99 KB of the smallest Ampere cards, and the loops over the interior
tiles of an extended model keep all that they need in registers.
"""

from typing import NamedTuple

import torch
import triton

from tam.attention.backends.triton.arguments import CommonArguments
from tam.attention.backends.triton.plan import Plan


class TileSizes(NamedTuple):
    HELD: int  # tokens that a program holds
    TILE: int  # tokens that it streams at a time: at most 64, a mask's word
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


class KernelSizes(NamedTuple):
    forward: TileSizes
    query_gradients: TileSizes
    key_gradients: TileSizes


# By the greatest size of a token, in bytes.
SIZES = {
    128: KernelSizes(
        TileSizes(128, 64, 8, 3, 128), TileSizes(128, 32, 8, 3), TileSizes(128, 32, 8, 3)
    ),
    192: KernelSizes(TileSizes(128, 64, 8, 3), TileSizes(128, 32, 8, 2), TileSizes(128, 32, 8, 2)),
    256: KernelSizes(TileSizes(128, 64, 8, 2), TileSizes(64, 32, 4, 2), TileSizes(64, 32, 8, 2)),
    512: KernelSizes(TileSizes(64, 16, 8, 2), TileSizes(32, 16, 8, 1), TileSizes(32, 16, 8, 1)),
    1024: KernelSizes(TileSizes(16, 16, 8, 1), TileSizes(16, 16, 8, 1), TileSizes(16, 16, 8, 1)),
}
if triton.__version__.startswith("3.6."):  # its code for these needs more registers than there are
    SIZES[128] = SIZES[256]


def tile_sizes(plan: Plan, call: CommonArguments, dtype: torch.dtype) -> KernelSizes:
    size = sum(slab.value for slab in call.channels.SLABS) * dtype.itemsize
    if dtype == torch.float32:  # each operand is held as two TF32 halves
        size = min(2 * size, max(SIZES))
    chosen = next(row for limit, row in SIZES.items() if size <= limit)
    problem = plan.problem
    extras = problem.strength or problem.dropout or problem.mask is not None or call.LISTED.value
    if extras or any(sweep.laps for sweep in plan.sweeps):  # each takes registers for every score
        leaner = chosen.forward._replace(TILE=min(32, chosen.forward.TILE), maxnreg=None)
        return chosen._replace(forward=leaner)
    return chosen
