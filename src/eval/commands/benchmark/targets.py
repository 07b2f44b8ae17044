"""The `targets` suite: a fixed set of speed ratios within one run, and two peaks of memory."""

from typing import NamedTuple

import torch

from eval.commands.benchmark.cases import Case
from eval.commands.benchmark.race import Entrant
from eval.commands.benchmark.settings import Mode
from eval.core import measure
from eval.core.journal import Row

BASE = Case()
WINDOW = Case(window=128)


class Target(NamedTuple):
    """The measure of one entrant, or the first one's over the second one's."""

    words: str
    entrants: tuple[Entrant, ...]

    def value(self, rows: list[Row]) -> float | None:
        values = [row.get(self.entrants[0].measure) for row in rows]
        top, bottom = (*values, 1)[:2]
        return None if top is None or bottom is None else top / bottom


def _against_dense(case: Case, mode: Mode = "forward") -> tuple[Entrant, Entrant]:
    return Entrant(case, mode, "dense"), Entrant(case, mode, "sdpa")


def _against_ordinary(case: Case) -> tuple[Entrant, Entrant]:
    return Entrant(case, "forward", "sdpa"), Entrant(case, "forward", "ordinary")


def _memory(backend: str) -> Target:
    entrant = Entrant(Case(length=8192), "forward_backward", backend, "peak_memory_mb")
    return Target(f"Extra MB, forward and backward, 8,192 tokens, {backend}", (entrant,))


TARGETS = {
    "forward_heads": Target("Forward, speed-up over the dense mask, heads", _against_dense(BASE)),
    "forward_channels": Target(
        "Forward, speed-up over the dense mask, channels", _against_dense(Case(layout="channels"))
    ),
    "forward_cost": Target("Forward, time over ordinary attention's", _against_ordinary(BASE)),
    "backward": Target(
        "Forward and backward, speed-up over the dense mask",
        _against_dense(BASE, "forward_backward"),
    ),
    "window": Target("Line window 128, speed-up over the dense mask", _against_dense(WINDOW)),
    "window_scaling": Target(
        "Line window 128, time at ten times the length",
        tuple(Entrant(Case(window=128, length=n), "forward", "sdpa") for n in (20480, 2048)),
    ),
    "depth_one": Target(
        "Depth 1, time over ordinary attention's", _against_ordinary(Case(depth=1))
    ),
    "memory_sdpa": _memory("sdpa"),
    "memory_chunked": _memory("chunked"),
}


def matmul_share(
    forward_ms: float, device: torch.device, dtype: torch.dtype, repeats: int
) -> dict[str, float]:
    """The device's matmul rate, and how much of it `BASE`'s forward pass reaches."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size).to(device, dtype)
    seconds = measure.race({"": lambda: matrix @ matrix}, device, repeats)[""]
    rate = 2 * size**3 / measure.quartiles(seconds)[1]
    visible_pairs = BASE.depth * BASE.heads * BASE.length * (BASE.length + 1) / 2
    flops = 4 * BASE.head_width * visible_pairs
    return {"matmul_share": flops / (forward_ms / 1000) / rate, "matmul_gflops": rate / 1e9}
