"""Tokenise prompts, as plain text or through the model's chat template."""

import re
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from tam.data.templates import DAY, Template
from tam.support.errors import TamError

_OPEN_REASONING = re.compile(r"([<\[][\w:]*(?:think|thought|reason)\w*[>\]])\s*\Z", re.IGNORECASE)


def encode(tokenizer: PreTrainedTokenizerBase, text: str, special: bool = True) -> list[int]:
    """Tokenise text. With `special`, keep any BOS that the tokenizer adds, but not its EOS."""
    ids = tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
    appended = special and len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return ids[:-1] if appended and not text.endswith(tokenizer.eos_token) else ids


def check_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        raise TamError("This model's tokenizer has no chat template. Leave out --chat_template.")


def as_chat(
    tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]], day: datetime = DAY
) -> str:
    """Render messages up to the start of the assistant's answer, with their special tokens.

    A template is asked not to reason. If it opens a reasoning block all the same, that is closed:
    otherwise the model would go on to reason instead of answering.
    """
    check_template(tokenizer)
    template = Template(tokenizer, {"enable_thinking": False, "thinking": False}, day)
    text = template.render(messages, for_reply=True)
    if opened := _OPEN_REASONING.search(text):
        return f"{text}\n{opened[1][0]}/{opened[1][1:]}\n\n"
    return text


def encode_prompt(tokenizer: PreTrainedTokenizerBase, text: str, chat: bool) -> list[int]:
    if chat:
        text = as_chat(tokenizer, [{"role": "user", "content": text}])
    return encode(tokenizer, text, special=not chat)
