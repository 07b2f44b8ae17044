"""Select documents that are long enough to be scored from their own start."""

from collections.abc import Callable, Iterable, Sized
from itertools import islice
from typing import TypeVar

from tam.support.errors import TamError

Tokens = TypeVar("Tokens", bound=Sized)

CHARACTERS_PER_TOKEN = 64  # far more than any tokenizer averages


def long_documents(
    rows: Iterable[str], encode: Callable[[str], Tokens], length: int, count: int | None
) -> list[Tokens]:
    """Return the tokens of the first `count` distinct rows that have at least `length` tokens."""
    different = dict.fromkeys(rows)
    encoded = (encode(row[: length * CHARACTERS_PER_TOKEN]) for row in different)
    found = list(islice((ids for ids in encoded if len(ids) >= length), count))
    if not found:
        raise TamError(
            f"--by_document needs a row of {length} tokens, and all {len(different)} are "
            "shorter. Give longer documents, or leave it out to join them."
        )
    return found
