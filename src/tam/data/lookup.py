"""Synthetic lookup tasks: facts, then questions about them. Only the answers get a loss.

    multikey   (k₁ v₁) (k₂ v₂) …   then keys, each answered by its v
    multihop   (a₁ b₁) (b₂ c₂) (a₂ b₂) (b₁ c₁) …   then a's, each answered by its c

A fact is one token, which stands for a pair of symbols. Written as two, it would need an induction
head before any lookup, and small models spend most of a short run waiting for one.

The vocabulary sets the number of symbols in each role, and the length the number of chains.
Training asks at random, so that ruling out used answers does not pay. Held-out sequences ask for
each chain once, so that no answer can be copied.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tam.data.windows import PAD, unlearned
from tam.support.errors import TamError, check_whole

LookupKind = Literal["multikey", "multihop"]
HOPS = {"multikey": 1, "multihop": 2}
SPLITS = ("train", "validation", "test")
ASKED = 2  # training questions for each chain


@dataclass(frozen=True)
class Lookup:
    kind: LookupKind
    vocab_size: int
    seed: int

    def __post_init__(self) -> None:
        check_whole("vocab_size", self.vocab_size, 2)
        check_whole("seed", self.seed, 0)

    def tokens_for(self, symbols: int) -> int:
        """Return the vocabulary size needed for each role's symbols and each hop's pairs."""
        hops = HOPS[self.kind]
        return (hops + 1) * symbols + hops * symbols**2

    @property
    def symbols(self) -> int:
        most = math.isqrt(self.vocab_size)
        return next(n for n in range(most, -1, -1) if self.tokens_for(n) <= self.vocab_size)

    def chains(self, length: int) -> int:
        each = HOPS[self.kind] + 2 * ASKED
        count = length // each
        if count < 2:
            raise TamError(f"{self.kind} needs a length of at least {2 * each - 1}.")
        if count > self.symbols:
            raise TamError(
                f"{self.kind} has {count} chains at this length, which need a vocab_size of at "
                f"least {self.tokens_for(count)}, not {self.vocab_size}."
            )
        return count

    def guessing(self, length: int) -> float:
        """Return the held-out perplexity of guessing among the answers not yet used."""
        count = self.chains(length)
        return math.exp(math.lgamma(count + 1) / count)

    def sequence(self, split: str, index: int, length: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, SPLITS.index(split), index])
        count, hops, size = self.chains(length), HOPS[self.kind], self.symbols
        chains = np.stack([role * size + rng.permutation(size)[:count] for role in range(hops + 1)])
        facts = (hops + 1) * size + chains[:-1] * size + chains[1:] % size
        asked = rng.choice(count, ASKED * count) if split == "train" else rng.permutation(count)
        questions = np.stack([unlearned(chains[0, asked]), chains[-1, asked]], axis=1)
        tokens = np.concatenate([unlearned(rng.permutation(facts.flatten())), questions.flatten()])
        return np.pad(tokens, (0, length - len(tokens)), constant_values=PAD)
