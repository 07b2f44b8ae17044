"""Synthetic lookups: facts, and then questions about them. Only the answers are learned.

    multikey   k₁ v₁  k₂ v₂ …   then each k in another order, answered by its v
    multihop   a₁ b₁  b₂ c₂  a₂ b₂  b₁ c₁ …   then each a, answered by its c

Each role draws from its own part of the vocabulary. The length sets the number of facts.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tam.data.windows import PAD, unlearned
from tam.errors import TamError, check_whole

LookupKind = Literal["multikey", "multihop"]
HOPS = {"multikey": 1, "multihop": 2}
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Lookup:
    kind: LookupKind
    vocab_size: int
    seed: int

    def __post_init__(self) -> None:
        check_whole("vocab_size", self.vocab_size, 2)
        check_whole("seed", self.seed, 0)

    def chains(self, length: int) -> int:
        """Each takes two tokens for every hop, and two for its question."""
        roles = HOPS[self.kind] + 1
        count = length // (2 * roles)
        if count < 2:
            raise TamError(f"{self.kind} needs a length of at least {4 * roles - 1}.")
        if count * roles > self.vocab_size:
            raise TamError(
                f"{self.kind} has {count} chains at this length, which need a vocab_size of at "
                f"least {count * roles}, not {self.vocab_size}."
            )
        return count

    def guessing(self, length: int) -> float:
        """The perplexity of choosing among the answers that have not been used yet."""
        count = self.chains(length)
        return math.exp(math.lgamma(count + 1) / count)

    def sequence(self, split: str, index: int, length: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, SPLITS.index(split), index])
        count, roles = self.chains(length), HOPS[self.kind] + 1
        size = self.vocab_size // roles
        chains = np.stack([r * size + rng.permutation(size)[:count] for r in range(roles)], axis=1)
        facts = rng.permutation(np.concatenate([chains[:, r : r + 2] for r in range(roles - 1)]))
        asked = rng.permutation(chains)
        questions = np.stack([unlearned(asked[:, 0]), asked[:, -1]], axis=1)
        tokens = np.concatenate([unlearned(facts), questions]).flatten()
        return np.pad(tokens, (0, length - len(tokens)), constant_values=PAD)
