"""Sequences with a known period. Each is a function of (seed, split, index) alone."""

import zlib
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tam.data.lookup import HOPS, SPLITS, Lookup
from tam.data.settings import Kind
from tam.support.errors import TamError, check_choice, check_nonnegative, check_whole

WAVES = 3


def synthetic(
    kind: Any, period: int, vocab_size: int, noise: float, seed: int
) -> "Signal | Lookup":
    """Build the sequence generator of this kind. Lookups ignore `period` and `noise`."""
    check_choice("kind", kind, get_args(Kind))
    if kind in HOPS:
        return Lookup(kind, vocab_size, seed)
    return Signal(kind, period, vocab_size, noise, seed)


@dataclass(frozen=True)
class Signal:
    """A generator of periodic or sinusoidal token sequences.

    `periodic` repeats a random motif, and replaces a share `noise` of its tokens at random.
    `sinusoidal` sums three sines that fit the period, scaled to ±1, adds Gaussian noise of standard
    deviation `noise`, and quantises the result.
    """

    kind: Kind
    period: int
    vocab_size: int
    noise: float
    seed: int

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("periodic", "sinusoidal"))
        check_whole("period", self.period, 2)
        check_whole("vocab_size", self.vocab_size, 2)
        check_whole("seed", self.seed, 0)
        check_nonnegative("noise", self.noise)
        if self.noise > 1:
            raise TamError(f"noise must be at most 1, not {self.noise}.")
        if self.kind == "periodic" and self.vocab_size**self.period < 256:
            raise TamError(
                f"period {self.period} and vocab_size {self.vocab_size} give too few motifs to "
                "hold some out. Raise either."
            )

    def sequence(self, split: str, index: int, length: int) -> np.ndarray:
        part = SPLITS.index(split)
        rng = np.random.default_rng([self.seed, part, index])
        if self.kind == "sinusoidal":
            return self._sinusoidal(rng, length)
        while True:  # each motif belongs to one split
            motif = rng.integers(self.vocab_size, size=self.period)
            if zlib.crc32(motif.astype("<i8").tobytes()) % len(SPLITS) == part:
                break
        noisy = rng.random(length) < self.noise
        return np.where(noisy, rng.integers(self.vocab_size, size=length), np.resize(motif, length))

    def _sinusoidal(self, rng: np.random.Generator, length: int) -> np.ndarray:
        turns = rng.integers(1, max(1, self.period // 4) + 1, size=(WAVES, 1))
        amplitude, phase = rng.random((WAVES, 1)), rng.random((WAVES, 1))
        waves = amplitude * np.sin(2 * np.pi * (turns * np.arange(length) / self.period + phase))
        level = waves.sum(0) / amplitude.sum() + self.noise * rng.standard_normal(length)
        return ((level + 1) / 2 * self.vocab_size).clip(0, self.vocab_size - 1).astype(np.int64)
