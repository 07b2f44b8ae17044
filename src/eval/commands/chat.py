"""`evaluate.py chat`: try a model by hand."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.commands.models import ModelOptions
from eval.commands.settings import ChatSettings
from eval.output.tables import printable
from eval.scoring.generation import Reader, end_tokens
from eval.scoring.prompts import encode
from tam.data.templates import Template
from tam.models.lengths import length_limit
from tam.support.errors import TamError
from tam.support.text import check_decoded

Message = dict[str, str]
NEXT_TURN = "\nUser:"  # where a model with no chat template starts to speak for the user


class Chat(ChatSettings):
    turns = failures = 0

    def main(self, options: ModelOptions) -> None:
        source = options.open(name := options.single())
        with options.loaded(name, source) as (model, _), torch.no_grad():
            with suppress(EOFError, KeyboardInterrupt):
                self.converse(model, source.tokenizer)
            print()
        if self.failures:
            raise TamError(f"{self.failures} of {self.turns} messages got no answer.")

    def converse(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        limit = length_limit(model, self.max_length)
        new_tokens = min(self.max_new_tokens, limit // 2) if limit else self.max_new_tokens
        budget, rng = limit and limit - new_tokens, torch.Generator().manual_seed(self.seed)
        self.check_system(tokenizer, budget)
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  (importing it gives input() line editing)
        if isinstance(sys.stdin, io.TextIOWrapper):  # so that a bad byte spoils one message alone
            sys.stdin.reconfigure(errors="surrogateescape")
        template = "its chat template" if tokenizer.chat_template else "a plain template"
        print(f"Chatting through {template}. Ctrl-C or Ctrl-D leaves.")
        messages: list[Message] = []
        while True:
            if not (text := input("\nYou: ").strip()):
                continue
            self.turns += 1
            asked = [*messages, {"role": "user", "content": text}]
            try:
                check_decoded(text, "That message")
                prompt = self.prompt(tokenizer, asked, budget)
            except TamError as error:
                print(f"error: {error}", file=sys.stderr)
                self.failures += 1
                continue
            print("Model: ", end="", flush=True)
            reply = ""
            for piece in self.reply(model, tokenizer, prompt, new_tokens, rng):
                print(printable(piece), end="", flush=True)
                reply += piece
            print()
            messages = [*asked, {"role": "assistant", "content": reply.strip()}]

    def check_system(self, tokenizer: PreTrainedTokenizerBase, budget: int | None) -> None:
        """Raise if the system prompt or the chat template would make every turn fail."""
        check_decoded(self.system or "", "--system")
        needed = len(self.prompt(tokenizer, [{"role": "user", "content": "?"}], None))
        if budget is not None and needed > budget:
            raise TamError(
                f"{'--system' if self.system else 'The chat template'} takes {needed} tokens, and "
                f"{budget} fit beside the reply. Shorten it, or lower --max_new_tokens."
            )

    def prompt(
        self, tokenizer: PreTrainedTokenizerBase, messages: list[Message], budget: int | None
    ) -> list[int]:
        """Encode the system prompt and the recent messages that fit, starting at a user's."""
        recent = messages[-self.window if self.history else -1 :]
        system = [{"role": "system", "content": self.system}] if self.system else []
        for start in (i for i, message in enumerate(recent) if message["role"] == "user"):
            ids = _tokens(tokenizer, system + recent[start:])
            if budget is None or len(ids) <= budget:
                return ids
        raise TamError(
            f"That message makes a prompt of {len(ids)} tokens, and {budget} fit beside the "
            "reply. Shorten it, or lower --max_new_tokens."
        )

    def reply(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompt: list[int],
        new_tokens: int,
        rng: torch.Generator,
    ) -> Iterator[str]:
        """Yield the reply in pieces, each as soon as later tokens cannot change it."""
        reader, stop = Reader(model, [prompt]), end_tokens(model, tokenizer)
        ending = None if tokenizer.chat_template else NEXT_TURN
        tokens: list[int] = []
        text, shown = "", 0
        for _ in range(new_tokens):
            logits = reader.next_logits()
            token = logits.argmax(-1)
            if self.temperature:
                below_best = logits.cpu().double() - float(logits.max())  # so that none overflows
                chances = (below_best / self.temperature).softmax(-1)
                token = torch.multinomial(chances, 1, generator=rng)[0].to(logits.device)
            if int(token) in stop:
                break
            reader.append(token)
            tokens.append(int(token))
            text = tokenizer.decode(tokens, skip_special_tokens=True).lstrip()
            if ending and ending in text:
                text = text.partition(ending)[0]
                break
            certain = _certain_length(text, ending or "")
            if certain > shown:
                yield text[shown:certain]
                shown = certain
        yield text[shown:]


def _certain_length(text: str, ending: str) -> int:
    """Return the length of `text` without a half-decoded last character or a start of `ending`."""
    held = max(n for n in range(len(ending) + 1) if text.endswith(ending[:n]))
    return len(text[: len(text) - held].rstrip("\N{REPLACEMENT CHARACTER}"))


def _tokens(tokenizer: PreTrainedTokenizerBase, messages: list[Message]) -> list[int]:
    if tokenizer.chat_template:
        text = Template(tokenizer, {}, datetime.now()).render(messages, for_reply=True)
        return encode(tokenizer, text, special=False)
    lines = [f"{message['role'].title()}: {message['content']}" for message in messages]
    return encode(tokenizer, "\n".join([*lines, "Assistant:"]))
