"""Helpers for both command lines: short errors, lists without brackets, and quiet libraries."""

import errno
import json
import os
import signal
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from tam.support.errors import TamError, first_line, is_out_of_memory
from tam.support.signals import Stopped, stopping


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn a user's mistake into one message on stderr and a non-zero exit."""
    try:
        with stopping():
            yield
    except (KeyboardInterrupt, Stopped) as stop:
        number = stop.number if isinstance(stop, Stopped) else signal.SIGINT
        saved = getattr(stop, "__notes__", [])  # added by code that saved its progress
        print(f"Interrupted by {signal.Signals(number).name}.", *saved, file=sys.stderr)
        raise SystemExit(128 + number) from None
    except Exception as error:
        message = own_cause(error) or _shortage(error) or (isinstance(error, OSError) and error)
        if not message or os.environ.get("TAM_DEBUG"):
            raise
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(2) from None


def _shortage(error: Exception) -> str | None:
    if is_out_of_memory(error):
        advice = getattr(error, "__notes__", ["Lower the batch size or the length."])
        return f"Out of memory ({first_line(error)}). {' '.join(advice)}"
    # Match the message, since safetensors raises its own exception type for a full disk.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return (
            f"There is no room to write ({first_line(error)}). The files saved before are whole: "
            "make room, and run it again."
        )
    return None


def quiet_libraries() -> None:
    """Hide loading bars, which would bury our own output, and show warnings as one line."""
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    if sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()  # downloads are worth watching
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def parser_error(message: str, cause: BaseException | None, command: str) -> TamError:
    """Shorten a parser's error, which has a nested line for each type it tried, to one message."""
    lines = dict.fromkeys(line.strip(" -") for line in message.splitlines() if line.strip())
    kept = [
        line for line in lines if not line.startswith(("Subtypes:", "Errors:", "Given value type"))
    ]
    text = " ".join(kept).rstrip(".")[:500]
    return own_cause(cause) or TamError(f"{text}. See `{command} --help`.")


def own_cause(error: BaseException | None) -> TamError | None:
    """Return the `TamError` behind an exception, if any. Parsers wrap what constructors raise."""
    while error is not None and not isinstance(error, TamError):
        error = error.__cause__
    return error


def bracket_lists(args: Sequence[str], list_flags: Collection[str]) -> list[str]:
    """Rewrite `--flag a,b` and `--flag a b` as the `--flag=[a, b]` that the parser expects."""
    result: list[str] = []
    rest = list(args)
    while rest:
        flag, equals, first = (argument := rest.pop(0)).partition("=")
        if flag not in list_flags:
            result.append(argument)
            continue
        words = [first] if equals else []
        while rest and not rest[0].startswith("--") and rest[0] != "-h":
            words.append(rest.pop(0))
        text = ",".join(words)
        if words and not text.startswith("[") and text not in ("all", "null"):
            items = (
                i for word in words for i in ([word] if os.path.exists(word) else word.split(","))
            )
            text = json.dumps([item.strip() for item in items if item.strip()])
        elif text.startswith("["):
            text = " ".join(words)
        result.append(f"{flag}={text}" if words else flag)
    return result
