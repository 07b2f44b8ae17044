"""Fitting a prompt to a length, by cutting tokens out of its middle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tam.support.errors import TamError


class Example(NamedTuple):
    """A prompt that may lose tokens from its middle, but none of its `opening` or `closing`.

    Retrieval replaces the `context`, which is a part of the prompt, by passages that match `query`.
    """

    prompt: str
    opening: str
    closing: str
    answers: list[str]
    classes: list[str] | None = None
    context: str = ""
    query: str = ""


@dataclass
class Fitter:
    encode: Callable[[str], list[int]]
    limit: int | None  # of prompt plus answer
    new_tokens: int
    kept_head: Callable[[int, int], int]  # see `Suite.kept_head`

    def check(self, task: str, examples: Iterable[Example]) -> None:
        if self.limit is None:
            return
        budget = self.limit - self.new_tokens
        for number, example in enumerate(examples, start=1):
            if self._head(example, budget) is None and len(self.encode(example.prompt)) > budget:
                raise TamError(
                    f"{task}, example {number}: its question would be cut off. A length of "
                    f"{self.limit}, less {self.new_tokens} for the answer, leaves {max(0, budget)} "
                    "tokens for the prompt. Raise --max_length, or leave the task out with --tasks."
                )

    def fit(self, example: Example) -> tuple[list[int], int]:
        """Return a checked example's tokens after cutting, and how many were cut."""
        ids = self.encode(example.prompt)
        budget = len(ids) if self.limit is None else self.limit - self.new_tokens
        if (excess := len(ids) - budget) <= 0 or (head := self._head(example, budget)) is None:
            return ids, 0
        return ids[:head] + ids[head + excess :], excess

    def _head(self, example: Example, budget: int) -> int | None:
        """Return how many leading tokens to keep, or None if a cut would reach the question."""
        opening, closing = (
            len(self.encode(text)) if text else 0 for text in (example.opening, example.closing)
        )
        head = self.kept_head(budget, closing)
        return head if max(1, opening) <= head <= budget - closing else None
