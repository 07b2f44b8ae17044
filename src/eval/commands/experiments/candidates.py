"""The `tune` section of an experiments file: the settings among which each experiment chooses."""

import math
from dataclasses import dataclass, field
from itertools import combinations, product

from tam.support.errors import TamError

# Values by flag name. With a value type, the parser would rewrite "1e-4" and change the digests.
Flags = dict
Candidates = dict[str, Flags]
MOST_CANDIDATES = 256


@dataclass(kw_only=True)
class Tune:
    """Flags by candidate, and flags for the trials alone.

    A list of several groups of candidates stands for every combination of one from each.
    """

    candidates: Candidates | list[Candidates] = field(default_factory=dict)
    set: Flags = field(default_factory=dict)

    @property
    def groups(self) -> list[Candidates]:
        return self.candidates if isinstance(self.candidates, list) else [self.candidates]

    def combined(self) -> Candidates:
        """Return the flags of each trial, under a name such as `low+high`."""
        choices = product(*(group.items() for group in self.groups)) if self.candidates else ()
        return {
            "+".join(name for name, _ in choice): {k: v for _, x in choice for k, v in x.items()}
            for choice in choices
        }

    def check(self, experiments: dict[str, Flags | None]) -> None:
        if (self.candidates or self.set) and min(map(len, self.groups), default=0) < 2:
            raise TamError("tune needs at least two candidates to choose between, in each group.")
        if (count := math.prod(map(len, self.groups))) > MOST_CANDIDATES:
            raise TamError(f"tune has {count:,} candidates, and the limit is {MOST_CANDIDATES}.")
        tried = [{flag for flags in group.values() for flag in flags} for group in self.groups]
        for one, other in combinations(tried, 2):
            if both := sorted(one & other):
                raise TamError(f"Two groups of tune.candidates set {both[0]}. Keep it in one.")
        tuned = [(name, x) for name, x in experiments.items() if (x or {}).get("tune", True)]
        for name, flags in [("tune.set", self.set), *tuned]:
            if both := sorted({flag for own in tried for flag in own} & (flags or {}).keys()):
                raise TamError(
                    f"{name} sets {both[0]}, which tune chooses. Leave out one of the two."
                )
