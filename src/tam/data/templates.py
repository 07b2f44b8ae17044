"""Render messages with a chat template, and locate the assistant's replies in the result.

A reply is never searched for by its words. Either the template marks it, with {% generation %}, or
it is what differs from the same conversation with a placeholder for each reply.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from itertools import count, islice
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tam.support.errors import TamError

DAY = datetime(2025, 1, 1)  # some templates print the date, and no score may depend on that
CONTENT = ("tools", "documents", "tool_calls", "reasoning_content")  # these must not be dropped
PRIVATE_USE = 0xF0000  # the characters from here on serve as markers

_CLOCK = re.compile(r"""strftime_now\s*\(\s*(['"])(.*?)\1\s*\)""")
_MARK = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_OPTIONS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys()
_UNTOLD = (
    "The chat template does not keep the replies apart from the other messages, so they cannot be "
    "learned alone. Join replies that follow each other, or mark them with {% generation %}."
)

Message = dict[str, Any]


class Reply(NamedTuple):
    start: int
    stop: int
    is_whole: bool = False  # the span may include the end-of-turn token


class Template:
    """A tokenizer's chat template. It gets all `variables` but options and special tokens."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any], day: datetime = DAY
    ) -> None:
        source = tokenizer.get_chat_template(tools=variables.get("tools"))
        self.source = _CLOCK.sub(lambda call: repr(day.strftime(call[2])), source)
        if re.search(r"strftime_now\s*\(", self.source):
            raise TamError("The chat template reads the clock in a way that cannot be held still.")
        self.tokenizer = tokenizer
        self.variables = {
            name: value
            for name, value in variables.items()
            if name in CONTENT or not (name in _OPTIONS or name.endswith("_token"))
        }

    def render(self, messages: list[Message], for_reply: bool = False, source: str = "") -> str:
        """Render messages as text, which includes the template's own special tokens."""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=source or self.source,
                tokenize=False,
                add_generation_prompt=for_reply,
                **self.variables,
            )
        except (TemplateError, TypeError, ValueError) as error:  # such as for a system prompt
            raise TamError(f"The model's chat template refuses these messages: {error}") from error

    def replies(
        self, messages: list[Message], wanted: Callable[[Message], bool]
    ) -> tuple[str, list[Reply]]:
        """Return the conversation's text, and the spans of the replies that are `wanted`."""
        given = {name for fields in (self.variables, *messages) for name in fields}
        if dropped := [name for name in CONTENT if name in given and name not in self.source]:
            raise TamError(
                f"The model's chat template has no place for {dropped[0]}. Use one that has, or "
                "write them into the messages' content."
            )
        text = self.render(messages)
        used = {*text, *"".join(message["content"] for message in messages)}
        hole, pin = islice((x for x in map(chr, count(PRIVATE_USE)) if x not in used), 2)
        bare = [_emptied(message, hole) for message in messages]
        turns = [message for message in messages if message["role"] == "assistant"]
        if _MARK.search(self.source):
            found = self._marked(messages, bare, hole, pin, text)
            if all(map(wanted, turns)):
                return text, found
        else:
            found = self._differing(messages, bare, hole, pin, text)
        if len(found) != len(turns):
            raise TamError(_UNTOLD)
        return text, [reply for reply, turn in zip(found, turns, strict=True) if wanted(turn)]

    def _header(self, messages: list[Message]) -> str:
        """Return the generation prompt, which opens a reply and which the model never writes."""
        first = next(at for at, message in enumerate(messages) if message["role"] == "assistant")
        asked, plain = (self.render(messages[: first or 1], x) for x in (True, False))
        return asked[len(commonprefix([asked, plain])) :]  # noqa: RUF071

    def _marked(
        self, messages: list[Message], bare: list[Message], hole: str, pin: str, text: str
    ) -> list[Reply]:
        source = _MARK.sub(lambda m: f"{{%{m[1]} if true %}}{pin}{{% endif {m[2]}%}}", self.source)
        pieces, samples = (self.render(x, source=source).split(pin) for x in (messages, bare))
        if "".join(pieces) != text or len(pieces) < 3:
            raise TamError(_UNTOLD)
        header = self._header(messages)
        header *= any(sample.startswith(header) for sample in samples[1::2])
        is_whole = not all(sample.rstrip().endswith(hole) for sample in samples[1::2])
        found, start = [], 0
        for before, reply in zip(pieces[::2], pieces[1::2], strict=False):
            start += len(before)
            found.append(
                Reply(start + len(header) * reply.startswith(header), start + len(reply), is_whole)
            )
            start += len(reply)
        return found

    def _differing(
        self, messages: list[Message], bare: list[Message], hole: str, pin: str, text: str
    ) -> list[Reply]:
        """Locate replies by comparing with a rendering that has placeholders for them.

        A marker (`pin`) in each user or tool message cuts both texts into matching pieces.
        """
        pieces, frames = (
            self.render([_pinned(message, pin) for message in x]).split(pin)
            for x in (messages, bare)
        )
        if "".join(pieces) != text or len(pieces) != len(frames):  # the pins changed the output
            pieces, frames = [text], [self.render(bare)]
        header, found, offset = self._header(messages), [], 0
        for piece, frame in zip(pieces, frames, strict=True):
            if hole in frame:
                spans = _filling(frame.split(hole), piece, header)
                found += [Reply(offset + start, offset + stop) for start, stop in spans]
            offset += len(piece)
        return found


def _emptied(message: Message, hole: str) -> Message:
    return {"role": "assistant", "content": hole} if message["role"] == "assistant" else message


def _pinned(message: Message, pin: str) -> Message:
    """Put `pin` in the middle of a user or tool message, since templates trim and test its ends."""
    if message["role"] not in ("user", "tool"):
        return message
    content, words = message["content"], message["content"].strip()
    at = content.index(words) + (len(words) + 1) // 2
    return message | {"content": content[:at] + pin + content[at:]}


def _filling(frame: list[str], text: str, header: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of `text` that fill the gaps between the parts of `frame`."""
    before, *between, after = frame
    start = len(commonprefix([before, text]))  # noqa: RUF071
    if start < len(before) and header and header in before:  # reasoning, in place of none
        start = min(start, before.rindex(header) + len(header))
    stop = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))  # noqa: RUF071
    for index, part in enumerate(between):
        if not part or text.count(part, start, stop) != sum(
            later.count(part) for later in between[index:]
        ):
            raise TamError(_UNTOLD)
        yield start, (end := text.index(part, start))
        start = end + len(part)
    yield start, stop
