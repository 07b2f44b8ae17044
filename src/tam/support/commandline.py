"""What both command lines share: short errors, bare lists, and quiet libraries."""

import json
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import yaml

from tam.support.errors import TamError
from tam.support.files import read_text


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn a user's mistake into one message on stderr and a non-zero exit."""
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    except Exception as error:
        cause = own_cause(error) or (error if isinstance(error, OSError) else None)
        if cause is None or os.environ.get("TAM_DEBUG"):
            raise
        print(f"error: {cause}", file=sys.stderr)
        raise SystemExit(2) from None


def quiet_libraries() -> None:
    """Hide loading bars, which would bury our own output, and show warnings as one line."""
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    if sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        enable_progress_bars()  # downloads are worth watching
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def parser_error(message: str, cause: BaseException | None, command: str) -> TamError:
    """A parser's complaint as one short message. It nests a line for each type that it tried."""
    lines = dict.fromkeys(line.strip(" -") for line in message.splitlines() if line.strip())
    kept = [
        line for line in lines if not line.startswith(("Subtypes:", "Errors:", "Given value type"))
    ]
    text = " ".join(kept).rstrip(".")[:500]
    return own_cause(cause) or TamError(f"{text}. See `{command} --help`.")


def own_cause(error: BaseException | None) -> TamError | None:
    """The `TamError` behind an exception. Argument parsers wrap what constructors raise."""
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


def read_yaml(path: str) -> dict[str, Any]:
    """A config file's settings. `1e-4` stays a string here, and becomes a number when typed."""
    try:
        content = yaml.load(read_text(path), Loader=_UniqueKeys)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise TamError(f"{place}: not valid YAML ({getattr(error, 'problem', error)}).") from None
    if not isinstance(content, dict):
        raise TamError(f"{path} must hold settings as `name: value` lines.")
    return content


class _UniqueKeys(yaml.SafeLoader):
    """Plain YAML lets a repeated key silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)
