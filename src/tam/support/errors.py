"""The one exception for a user's mistake, and the checks that raise it most."""

import math
from collections.abc import Collection


class TamError(ValueError):
    """Bad input. The message names the option or file, the value and the fix."""


def check_whole(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise TamError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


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
