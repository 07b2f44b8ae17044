"""Split text in any script into words, for scoring answers, locating them and retrieval."""

import re
import unicodedata
from itertools import pairwise

# Chinese, Japanese, Thai, Lao, Burmese and Khmer have no spaces, so a character counts as a word.
UNSPACED = "\u3400-\u4dbf\u4e00-\u9fff\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # \w lacks vowel signs
WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W{UNSPACED}]|[{_MARKS}])+")
_HANGUL = re.compile("[\uac00-\ud7a3]+")
_NUMBER = re.compile(r"(?:(?<!\w)[-−])?\d+(?:[.,]\d+)*")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_INSIDE_WORD = re.compile(r"(?<=[^\W\d])['’.](?=[^\W\d])")  # as in Pike's and U.S.
ARTICLES = ("a", "an", "the")
STEM = 4  # letters


def answer_words(text: str) -> list[str]:
    """Return an answer's words, numbers and symbols, without case, punctuation or articles."""
    text = _INSIDE_WORD.sub("", unicodedata.normalize("NFKC", text).casefold())
    tokens = re.findall(
        rf"{_NUMBER.pattern}(?![a-z\d])|{WORD.pattern}|\S", _THOUSANDS.sub("", text)
    )
    words = [
        token.replace("−", "-")
        for token in tokens
        if len(token) > 1 or not unicodedata.category(token).startswith(("P", "C"))
    ]
    return [word for word in words if word not in ARTICLES] or words or tokens


def search_terms(text: str) -> list[str]:
    """Return the lower-case words, plus stems of non-Latin words so that inflected forms match."""
    terms = []
    for word in WORD.findall(text.casefold()):
        terms.append(word)
        if _HANGUL.fullmatch(word):  # particles join their nouns
            terms += [word[0], *map("".join, pairwise(word))]
        elif len(word) > STEM and word[0] > "\u036f":
            terms.append(word[:STEM])
    return terms
