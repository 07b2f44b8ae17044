"""The prompt around a text that questions are asked about. `qa` and `chat --text` share it."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from eval.tasks.qa.settings import SHOTS
from tam.data.questions import BREAK
from tam.support.templates import DAY, PRIVATE_USE, Message, as_chat

INSTRUCTION = "Answer each question in a few words, from the text above where it tells."
LABEL = "Question: "
TEXT, QUESTION = chr(PRIVATE_USE), chr(PRIVATE_USE + 1)  # stand for them in a rendered prompt


class Frame(NamedTuple):
    """A prompt is the opening, the text, the closing, and the cue of one question."""

    opening: str
    closing: str  # the instruction and the worked examples
    before_question: str
    after_question: str

    def cue(self, question: str) -> str:
        return self.before_question + question + self.after_question


class Prompt(NamedTuple):
    """The prompt as plain text, or as turns of the tokenizer's chat template."""

    tokenizer: PreTrainedTokenizerBase
    is_chat: bool
    shots: int = len(SHOTS)
    system: str | None = None
    day: datetime = DAY

    def around(self, messages: Sequence[Message]) -> tuple[str, str]:
        """Return what stands before the text and after it, up to the last message's answer."""
        examples = [text for shot in SHOTS[: self.shots] for text in shot]
        turns = [*examples, *(x["content"] for x in messages)]
        turns[::2] = [LABEL + question for question in turns[::2]]
        instruction = f"{BREAK}{INSTRUCTION}" if self.shots else ""
        turns[0] = f"{TEXT}{instruction}{BREAK}{turns[0]}"
        before, _, after = (self._as_chat if self.is_chat else self._plain)(turns).partition(TEXT)
        return before, after

    def frame(self) -> Frame:
        """Return the parts of a prompt that asks one question."""
        opening, after = self.around([{"role": "user", "content": QUESTION}])
        head, _, tail = after.partition(QUESTION)
        closing = head.removesuffix(LABEL).rstrip()
        return Frame(opening, closing, head[len(closing) :], tail)

    def _plain(self, turns: list[str]) -> str:
        parts = (f" {x}{BREAK}" if n % 2 else f"{x}\nAnswer:" for n, x in enumerate(turns))
        return (f"{self.system}{BREAK}" if self.system else "") + "".join(parts)

    def _as_chat(self, turns: list[str]) -> str:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for number, content in enumerate(turns):
            messages.append({"role": "assistant" if number % 2 else "user", "content": content})
        return as_chat(self.tokenizer, messages, self.day)
