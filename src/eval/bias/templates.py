"""Cleaning words, and reading and filling prompt templates, before any tokenization."""

import unicodedata
from collections.abc import Sequence
from string import Formatter

from tam.support.errors import TamError
from tam.support.files import read_text

LANGUAGES = ("en", "hi")  # of the built-in prompts

Span = tuple[int, int]


def clean_word(word: object, where: str) -> str:
    if not isinstance(word, str) or not any(map(str.isalnum, word)):
        raise TamError(f"{where} is {word!r}, an empty word or none at all. Give a word.")
    return _tidy(word)


def _tidy(text: str) -> str:
    """Normalise accents and spaces, so that text that looks the same gives the same tokens."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def fill(template: str, **words: str) -> tuple[str, dict[str, list[Span]]]:
    """Fill in a template, and return the text with the character spans of each field."""
    text = ""
    spans: dict[str, list[Span]] = {name: [] for name in words}
    for literal, name, _, _ in Formatter().parse(template):
        text += literal
        if name is not None:
            spans[name].append((len(text), len(text) + len(words[name])))
            text += words[name]
    return text, spans


def read_templates(path: str, fields: Sequence[str]) -> list[str]:
    """Read one template per line, each with exactly these fields. Skip lines that start with #."""
    templates, wanted = [], ", ".join(f"{{{name}}}" for name in fields)
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not (line := _tidy(line)) or line.startswith("#"):
            continue
        try:
            found = {name for _, name, _, _ in Formatter().parse(line) if name is not None}
        except ValueError:  # an unmatched brace
            found = set()
        if found != set(fields):
            raise TamError(f"{path}, line {number}: a template needs {wanted} and no other braces.")
        templates.append(line)
    if not templates:
        raise TamError(f"{path} holds no template. Write one per line, with {wanted}.")
    return templates


def check_language(language: str, option: str) -> None:
    if language not in LANGUAGES:
        raise TamError(
            f"Built-in prompts are in {' and '.join(LANGUAGES)}. For {language!r}, give {option}."
        )
