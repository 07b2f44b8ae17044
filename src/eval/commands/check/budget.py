"""Each task's settings, sized so that both models together fit the time."""

import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from eval.commands.check.pace import Pace
from eval.commands.check.settings import CheckSettings, Part
from eval.tasks.mmlu.data import Item, choose_subjects, read_split
from tam.hosts.context import declared_length, trained_length
from tam.support.errors import TamError

Settings = dict[str, Any]

SHARES: dict[Part, float] = {"speed": 2, "perplexity": 3, "mmlu": 3, "recall": 8}
MARGIN = 0.9  # of the time, since the pace is an estimate
SHORTEST_TEXT, LONGEST_TEXT, WINDOW = 512, 8192, 2048
FEWEST_WINDOWS, MOST_DOCUMENTS, TURNS, NEW_TOKENS = 8, 16, 3, 8
QUESTIONS, CHARACTERS_PER_TOKEN = 20, 4
ASKING = 1.25  # tokens read in recall, with the questions, for each token of text
WEAT_STEPS = 64
STRETCH = 1.5  # of its share, which recall may take to reach a longer text


def data_of(part: Part, asked: CheckSettings) -> Settings:
    """The settings that do not depend on the budget."""
    text = {"data": asked.data, "text_field": asked.text_field}
    by_part: dict[Part, Settings] = {
        "perplexity": text | {"dataset": asked.dataset},
        "recall": text | {"probes": ["facts"]},
        "mmlu": {"data": asked.mmlu},
    }
    return by_part.get(part, {})


def subjects_of(asked: CheckSettings) -> list[str]:
    """MMLU's, in a fixed, shuffled order."""
    subjects = choose_subjects(Path(asked.mmlu) if asked.mmlu else None, None)
    return random.Random(0).sample(subjects, len(subjects))


@dataclass
class Budget:
    asked: CheckSettings
    pace: Pace
    config: PreTrainedConfig
    collar: int = 0  # of an extended model, which is its host in any shorter window

    def plan(self, parts: list[Part], seconds: float) -> dict[Part, Settings]:
        """What a task leaves of its share goes to those after it."""
        sizers: dict[Part, Callable[[float], tuple[Settings, float]]] = {
            "recall": self.recall, "speed": self.speed, "perplexity": self.perplexity,
            "mmlu": self.mmlu,
        }  # fmt: skip
        left = MARGIN * seconds / 2 - WEAT_STEPS * self.pace.step * ("weat" in parts)  # a model
        plan = {part: data_of(part, self.asked) for part in parts}
        waiting = [part for part in sizers if part in parts]
        for index, part in enumerate(waiting):
            share = SHARES[part] / sum(SHARES[later] for later in waiting[index:])
            room = max(0.0, left) * (min(share, 1 / STRETCH) if part == "recall" else share)
            settings, cost = sizers[part](room)
            plan[part] |= settings
            left -= cost
        return plan

    @property
    def trained(self) -> int:
        return trained_length(self.config) or WINDOW

    @property
    def longest(self) -> int:
        return declared_length(self.config) or min(self.trained, LONGEST_TEXT)

    def recall(self, seconds: float) -> tuple[Settings, float]:
        """The longest length that fits, and one a quarter as long that the host was trained on."""

        def lengths(longest: int) -> list[int]:
            return sorted(
                {min(longest, max(SHORTEST_TEXT, min(longest // 4, self.trained))), longest}
            )

        def cost(longest: int) -> float:
            return sum(self.pace.reading(ASKING * n, n, scored=True) for n in lengths(longest))

        longest = _longest(self.longest, SHORTEST_TEXT, lambda n: cost(n) <= STRETCH * seconds)
        documents = min(MOST_DOCUMENTS, max(1, int(seconds / cost(longest))))
        return {"lengths": lengths(longest), "documents": documents}, documents * cost(longest)

    def speed(self, seconds: float) -> tuple[Settings, float]:
        def turn(length: int) -> float:
            return self.pace.reading(length, length) + 2 * NEW_TOKENS * self.pace.step

        room = self.longest - NEW_TOKENS
        length = min(room, _longest(self.longest, 64, lambda n: (TURNS + 1) * turn(n) <= seconds))
        turns = min(3 * TURNS, max(TURNS, int(seconds / turn(length)) - 1))
        settings = {"length": length, "new_tokens": NEW_TOKENS, "repeats": turns}
        return settings, (turns + 1) * turn(length)

    def perplexity(self, seconds: float) -> tuple[Settings, float]:
        def cost(length: int) -> float:
            return self.pace.reading(length, length, scored=True)

        shortest = max(64, 2 * self.collar)
        longest = max(shortest, min(self.trained, WINDOW))
        length = _longest(longest, shortest, lambda n: FEWEST_WINDOWS * cost(n) <= seconds)
        fewest = FEWEST_WINDOWS // 2 if self.collar else FEWEST_WINDOWS
        windows = max(fewest, int(seconds / cost(length)))
        return {"max_length": length, "stride": length, "limit": windows}, windows * cost(length)

    def mmlu(self, seconds: float) -> tuple[Settings, float]:
        """As many subjects as fit. If they all do, each gets more questions."""
        costs: dict[str, tuple[float, float]] = {}  # of the shots, and of a question
        misses = 0
        for subject, cost in self._subject_costs():
            fits = sum(a + QUESTIONS * b for a, b in (*costs.values(), cost)) <= seconds
            if fits or not costs:
                costs[subject] = cost
            if (misses := misses + (not fits)) == 3:
                break
        shots, question = map(sum, zip(*costs.values(), strict=True))
        limit = max(QUESTIONS // 4, int((seconds - shots) / question))
        return {"subjects": sorted(costs), "limit": limit}, shots + limit * question

    def _subject_costs(self) -> Iterator[tuple[str, tuple[float, float]]]:
        def tokens(items: list[Item]) -> float:
            return sum(
                len(x.question + "".join(x.choices)) / CHARACTERS_PER_TOKEN + 16 for x in items
            )

        data = Path(self.asked.mmlu) if self.asked.mmlu else None
        for subject in subjects_of(self.asked):
            try:
                shots, questions = [
                    read_split(data, subject, x)[:QUESTIONS] for x in ("dev", "test")
                ]
            except TamError as error:  # the first is known to be there
                warnings.warn(f"MMLU ends before {subject}. {error}", stacklevel=2)
                return
            prefix, each = tokens(shots[:5]), tokens(questions) / len(questions)
            yield subject, (self.pace.reading(prefix, prefix), self.pace.reading(each, 2 * prefix))


def _longest(length: int, shortest: int, fits: Callable[[int], bool]) -> int:
    while length // 2 >= shortest and not fits(length):
        length //= 2
    return length
