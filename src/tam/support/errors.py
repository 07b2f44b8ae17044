"""The one exception for a user's mistake, and the checks that raise it most."""

import math
import re
from collections.abc import Collection

MAX_LENGTH = 2**24  # tokens. Base models compute their rotary angles from float32 positions
MAX_COUNT = 2**20


class TamError(ValueError):
    """Bad input. The message names the option or file, the value and the fix."""


def check_whole(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise TamError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if value >= 2**64:
        raise TamError(f"{name} is over the limit of 2⁶⁴ − 1.")


def check_size(name: str, value: object, minimum: int = 1, limit: int = MAX_COUNT) -> None:
    """Raise unless `value` is a whole number within limits, for sizes that allocate memory."""
    check_whole(name, value, minimum)
    if isinstance(value, int) and value > limit:
        raise TamError(f"{name} {value} is over the limit of {limit:,}.")


def check_nonnegative(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise TamError(f"{name} must be a finite number of at least 0, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise TamError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def first_line(error: BaseException) -> str:
    """Return an exception's first line, short enough to quote inside our own message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an exception means that memory ran out. On a CPU, torch raises RuntimeError."""
    said = isinstance(error, RuntimeError) and re.search("can't allocate|out of memory", str(error))
    return isinstance(error, MemoryError) or bool(said)
