"""The speed and memory targets, as ratios within one run. They were set for float32 on a CPU."""

from collections.abc import Callable
from typing import NamedTuple

from eval.commands.benchmark.cases import Case, Mode

BASE = Case()
WINDOW = Case(window=128)


class Figure(NamedTuple):
    case: Case
    mode: Mode
    contender: str
    measure: str = "ms_per_iter"


class Target(NamedTuple):
    name: str
    text: str
    numerator: Figure
    denominator: Figure | None
    sense: str
    bound: float

    def value(self, look_up: Callable[[Figure], float | None]) -> float | None:
        top, bottom = look_up(self.numerator), look_up(self.denominator) if self.denominator else 1
        return None if top is None or bottom is None else top / bottom


def _against_dense(case: Case, mode: Mode = "forward") -> tuple[Figure, Figure]:
    return Figure(case, mode, "dense"), Figure(case, mode, "sdpa")


def _against_ordinary(case: Case) -> tuple[Figure, Figure]:
    return Figure(case, "forward", "sdpa"), Figure(case, "forward", "ordinary")


def _memory(backend: str) -> tuple[Figure, None]:
    return Figure(Case(length=8192), "forward_backward", backend, "peak_memory_mb"), None


# fmt: off
TARGETS = (
    Target("forward_heads", "Forward, speed-up over the dense mask, heads",
           *_against_dense(BASE), "≥", 1.8),
    Target("forward_channels", "Forward, speed-up over the dense mask, channels",
           *_against_dense(Case(layout="channels")), "≥", 2.7),
    Target("forward_cost", "Forward, time over ordinary attention's",
           *_against_ordinary(BASE), "≤", 0.85 * BASE.depth),
    Target("backward", "Forward and backward, speed-up over the dense mask",
           *_against_dense(BASE, "forward_backward"), "≥", 1.6),
    Target("window", "Line window 128, speed-up over the dense mask",
           *_against_dense(WINDOW), "≥", 8),
    Target("window_scaling", "Line window 128, time at ten times the length",
           Figure(Case(window=128, length=20480), "forward", "sdpa"),
           Figure(WINDOW, "forward", "sdpa"), "≤", 12),
    Target("depth_one", "Depth 1, time over ordinary attention's",
           *_against_ordinary(Case(depth=1)), "≤", 1.1),
    Target("memory_sdpa", "Extra MB, forward and backward, 8,192 tokens, sdpa",
           *_memory("sdpa"), "≤", 500),
    Target("memory_chunked", "Extra MB, forward and backward, 8,192 tokens, chunked",
           *_memory("chunked"), "≤", 500),
)
# fmt: on
DECODING_BOUND = 0.85  # of the untouched model's tokens per second
