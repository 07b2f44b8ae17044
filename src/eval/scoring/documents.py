"""Long documents, each read from its own start."""

from collections.abc import Callable, Iterable, Sized
from itertools import islice
from typing import TypeVar

from tam.errors import TamError

Tokens = TypeVar("Tokens", bound=Sized)

CHARACTERS_PER_TOKEN = 64  # far more than any tokenizer averages


def long_documents(
    rows: Iterable[str], encode: Callable[[str], Tokens], length: int, count: int | None
) -> dict[int, Tokens]:
    """By row number, the tokens of the first `count` different rows with `length` or more."""
    numbers: dict[str, int] = {}
    for number, row in enumerate(rows):
        numbers.setdefault(row, number)
    encoded = ((n, encode(row[: length * CHARACTERS_PER_TOKEN])) for row, n in numbers.items())
    found = dict(islice(((n, ids) for n, ids in encoded if len(ids) >= length), count))
    if not found:
        raise TamError(
            f"--by_document needs a row of {length} tokens, and all {len(numbers)} are shorter. "
            "Give longer documents, or leave it out to join them."
        )
    return found
