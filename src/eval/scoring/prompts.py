"""Tokenise prompts, as plain text or through the model's chat template."""

from transformers import PreTrainedTokenizerBase

from tam.support.templates import as_chat


def encode(tokenizer: PreTrainedTokenizerBase, text: str, special: bool = True) -> list[int]:
    """Tokenise text. With `special`, keep any BOS that the tokenizer adds, but not its EOS."""
    ids = tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
    appended = special and len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return ids[:-1] if appended and not text.endswith(tokenizer.eos_token) else ids


def encode_prompt(tokenizer: PreTrainedTokenizerBase, text: str, chat: bool) -> list[int]:
    if chat:
        text = as_chat(tokenizer, [{"role": "user", "content": text}])
    return encode(tokenizer, text, special=not chat)
