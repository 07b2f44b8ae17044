"""Locate the assistant's replies in a conversation that a chat template has rendered.

A reply is never searched for by its words. Either the template marks it, with {% generation %}, or
it is what differs from the same conversation with a placeholder for each reply.
"""

import re
from collections.abc import Callable, Iterator
from itertools import count, islice
from os.path import commonprefix
from typing import NamedTuple

from tam.support.errors import TamError
from tam.support.templates import CONTENT, PRIVATE_USE, Message, Template

_MARK = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_UNTOLD = (
    "The chat template does not keep the replies apart from the other messages, so they cannot be "
    "learned alone. Join replies that follow each other, or mark them with {% generation %}."
)


class Reply(NamedTuple):
    start: int
    stop: int
    is_whole: bool = False  # the span may include the end-of-turn token


class ReplyFinder(Template):
    """A chat template that also says where the replies are."""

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
