"""Conversations as training windows: one to a row, with loss on the assistant's turns alone."""

import re
import warnings
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tam.data.windows import PAD, Cursor, Stream, unlearned
from tam.support.errors import TamError
from tam.support.files import field

FIELD = "messages"
ROLES = ("system", "developer", "user", "assistant", "tool")
DAY = datetime(2025, 1, 1)  # some templates print the date, and no score may depend on that
_CLOCK = re.compile(r"""strftime_now\s*\(\s*(['"])(.*?)\1\s*\)""")

Message = dict[str, Any]


class Conversation(NamedTuple):
    place: str  # for messages, such as "FILE, line 3"
    messages: list[Message]

    @staticmethod
    def of(record: dict[str, Any], place: str) -> "Conversation":
        messages = []
        for number, message in enumerate(field(record, FIELD, list, place), 1):
            where = f"{place}, message {number}"
            if not isinstance(message, dict):
                raise TamError(f"{where} must be an object with a role and content.")
            role = field(message, "role", str, where).strip().lower()
            if role not in ROLES:
                raise TamError(f"{where}: the role {role!r} is not one of {', '.join(ROLES)}.")
            messages.append({"role": role, "content": field(message, "content", str, where)})
        if not any(m["role"] == "assistant" and m["content"].strip() for m in messages):
            raise TamError(f"{place} has no assistant's turn to learn from. Add one, or remove it.")
        return Conversation(place, messages)


def render(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    for_reply: bool,
    day: datetime = DAY,
    **variables: Any,
) -> str:
    """Through the chat template, which brings its own special tokens and may print the `day`."""
    template = _CLOCK.sub(lambda call: repr(day.strftime(call[2])), tokenizer.get_chat_template())
    if re.search(r"strftime_now\s*\(", template):
        raise TamError("The chat template reads the clock in a way that cannot be held still.")
    try:
        return tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=for_reply,
            **variables,
        )
    except TemplateError as error:  # such as one that takes no system prompt
        raise TamError(f"The model's chat template refuses these messages: {error}") from error


def encode(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> np.ndarray:
    """Its tokens. All but the assistant's words, and the token that ends them, are `unlearned`."""
    try:
        text = render(tokenizer, conversation.messages, for_reply=False)
        spans = list(_replies(tokenizer, conversation.messages, text))
    except TamError as error:
        raise TamError(f"{conversation.place}: {error}") from error
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = np.array(encoded["input_ids"], dtype=np.int32)
    starts, ends = np.array(encoded["offset_mapping"]).T
    learned = np.any([(ends > start) & (starts < stop) for start, stop in spans], axis=0)
    return np.where(learned, tokens, unlearned(tokens))


def _replies(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], text: str
) -> Iterator[tuple[int, int]]:
    """Where each lies in the text. Few templates mark them, so they are found by their words."""
    closers = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    closer = re.compile(rf"\s*(?:{'|'.join(re.escape(c) for c in closers if c.strip())})")
    stop = 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or not (words := message["content"].strip()):
            continue
        prompt = render(tokenizer, messages[:index], for_reply=True) if index else ""
        start = text.find(words, max(stop, len(commonprefix([prompt, text]))))  # noqa: RUF071
        if start < 0:
            raise TamError(
                f"The chat template rewrites message {index + 1}, so its tokens cannot be told "
                "from the prompt's. Remove what the template drops, such as earlier reasoning."
            )
        closed = closer.match(text, stop := start + len(words))
        yield start, (stop := closed.end() if closed else stop)


def rows(
    conversations: Iterable[Conversation],
    tokenizer: PreTrainedTokenizerBase,
    seq_len: int,
    cursor: Cursor,
) -> Stream:
    """One pass. A conversation is padded to the window, or loses its end."""
    number, first, _ = cursor
    for index, conversation in islice(enumerate(conversations), first, None):
        tokens = encode(tokenizer, conversation)
        row = np.full(seq_len + 1, PAD, dtype=np.int32)
        row[: len(tokens)] = tokens[: len(row)]
        if not (row[1:] >= 0).any():
            _warn(f"with no reply within data.seq_len {seq_len} are left out")
            continue
        if (tokens[len(row) :] >= 0).any():
            _warn(f"longer than data.seq_len {seq_len} lose their ends")
        yield row, (number, index + 1, 0)


def _warn(what: str) -> None:
    warnings.warn(f"Conversations {what}. Raise it to keep them whole.", stacklevel=1)
