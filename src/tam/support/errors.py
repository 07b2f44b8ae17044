"""The one exception for a user's mistake, and the checks that raise it most."""

import math
import re
from collections.abc import Collection

MAX_LENGTH = 2**24  # tokens. Hosts compute their rotary angles from float32 positions
MAX_COUNT = 2**20


class TamError(ValueError):
    """Bad input. The message names the option or file, the value and the fix."""


def check_whole(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise TamError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if value >= 2**64:
        raise TamError(f"{name} is over the limit of 2⁶⁴ − 1.")


def check_size(name: str, value: object, minimum: int = 1, limit: int = MAX_COUNT) -> None:
    """A length or count for which memory is set aside at once."""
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
    """A library's exception, short enough to quote inside our own message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a plain RuntimeError on a CPU."""
    said = isinstance(error, RuntimeError) and re.search("can't allocate|out of memory", str(error))
    return isinstance(error, MemoryError) or bool(said)
