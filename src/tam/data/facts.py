"""Made-up facts planted in a text, and questions about them.

Calibration trains on them and `recall` tests with them. Each split has its own wordings and its own
random stream, so no seed gives two splits the same facts.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, get_args

import numpy as np
from transformers import PreTrainedTokenizerBase

from tam.data.tokens import encode_following
from tam.data.wordings import WORDINGS, Probe, Split, Wording
from tam.support.errors import TamError

CUE_WORDS, PHRASE_WORDS = 3, 5
ONSETS = "b br d dr f g gr h j k kl l m n p pr r s st t tr v z"
VOWELS, ENDINGS = "aeiou", "klmnrst"
ATTEMPTS = 100
LONGEST_WORD = 24  # bytes. Without spaces, as in Chinese, a whole clause looks like a word
ALIKE = 12  # facts in a row that share a wording, so that only the key tells them apart

Maker = Callable[[], str]


class Question(NamedTuple):
    probe: str
    prompt: list[int]
    answer: list[int]
    position: int  # where the fact that holds the answer starts
    known_at: int  # where the last of its facts ends
    number: int = -1  # a human-written question's index in its source list


class Planted(NamedTuple):
    tokens: np.ndarray
    is_filler: np.ndarray  # False at the tokens of facts
    questions: list[Question]


class _Item(NamedTuple):
    probe: Probe
    facts: list[list[int]]
    holder: int  # the fact with the answer
    prompt: list[int]
    answer: list[int]


def plant(
    tokenizer: PreTrainedTokenizerBase,
    filler: Sequence[int],
    length: int,
    counts: Mapping[Probe, int],
    split: Split,
    seed: Sequence[int],
) -> Planted:
    """Spread facts evenly through the start of `filler`, and write `counts` questions on them.

    The text and any one question with its answer come to at most `length` tokens.
    """
    rng = np.random.default_rng([get_args(Split).index(split), *seed])
    for lender in (filler[:length], []):  # the text's own words, unless they take too many tokens
        inventor = _Inventor(tokenizer, lender, split, rng)
        items = [item for probe, n in counts.items() for item in inventor.items(probe, n)]
        owners = rng.permutation([n for n, item in enumerate(items) for _ in item.facts])
        taken = sum(len(fact) for item in items for fact in item.facts)
        taken += max(len(item.prompt) + len(item.answer) for item in items)
        if length - taken >= len(owners):
            break
    else:
        raise TamError(
            f"{len(items)} questions and their facts take {taken} tokens, and leave no text in "
            f"{length}. Ask fewer, or use a longer input."
        )
    pieces = cut(tokenizer, list(filler[: length - taken]), len(owners))

    tokens, is_filler = list(pieces[0]), [True] * len(pieces[0])
    places: list[list[range]] = [[] for _ in items]
    for owner, piece in zip(owners, pieces[1:], strict=True):
        fact = items[owner].facts[len(places[owner])]
        places[owner].append(range(len(tokens), len(tokens) + len(fact)))
        tokens += fact + piece
        is_filler += [False] * len(fact) + [True] * len(piece)
    questions = [
        Question(item.probe, item.prompt, item.answer, own[item.holder].start, own[-1].stop)
        for item, own in zip(items, places, strict=True)
    ]
    return Planted(np.array(tokens), np.array(is_filler), questions)


def text_of(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    """Decode without cleaning up spaces. phi's tokenizer asks for that, and transformers warns."""
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def cut(tokenizer: PreTrainedTokenizerBase, filler: list[int], cuts: int) -> list[list[int]]:
    """Split tokens into about equal pieces, at a sentence or line end where one is near."""
    step = len(filler) / (cuts + 1)
    ends = {t for t in set(filler) if text_of(tokenizer, [t]).endswith((".", "\n"))}
    borders = [0]
    for number in range(1, cuts + 1):
        nearby = range(round(number * step), round((number + 0.9) * step))
        borders.append(next((i for i in nearby if filler[i - 1] in ends), nearby.start))
    return [filler[a:b] for a, b in zip(borders, [*borders[1:], len(filler)], strict=True)]


class _Inventor:
    """Invents facts. Tests map made-up names to six-digit numbers; training varies both."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        filler: Sequence[int],
        split: Split,
        rng: np.random.Generator,
    ) -> None:
        self.tokenizer, self.split, self.rng = tokenizer, split, rng
        words = set(re.findall(r"[^\W\d_]{4,}", text_of(tokenizer, filler).lower()))
        self.vocabulary = sorted(word for word in words if len(word.encode()) <= LONGEST_WORD)
        self.used: set[str] = set()

    def items(self, probe: Probe, count: int) -> Iterator[_Item]:
        for first in range(0, count, ALIKE):
            wording = self.pick(WORDINGS[self.split][probe])
            key, value = self.makers(probe)
            for _ in range(min(ALIKE, count - first)):
                yield self.item(probe, wording, key, value)

    def makers(self, probe: Probe) -> tuple[Maker, Maker]:
        """Return the functions that generate this probe's keys and values."""
        key, value = self.name, self.number
        if probe == "phrase":
            key, value = (lambda: self.words(CUE_WORDS)), (lambda: self.words(PHRASE_WORDS))
        elif self.split == "train":
            key = self.pick([self.name, self.name, lambda: self.words(2).title(), self.code])
            value = self.pick(
                [self.number, self.number, self.name, self.code, lambda: self.words(2)]
            )
        return key, value

    def item(self, probe: Probe, wording: Wording, key: Maker, value: Maker) -> _Item:
        makers = {"key": key, "other": key, "value": value, "given": value}
        text = " ".join(wording.facts)
        slots = {s: self.fresh(make) for s, make in makers.items() if f"{{{s}}}" in text}

        facts = list(wording.facts)
        if "given" in slots and self.rng.random() < 0.5:  # ask for the earlier or the later one
            facts.reverse()
        holder = next(n for n, fact in enumerate(facts) if "{value}" in fact)
        question = "\n" + wording.question.format(**slots)
        prompt, answered = self.encode(question), self.encode(f"{question} {slots['value']}")
        planted = [self.encode(f"\n{fact.format(**slots)}\n") for fact in facts]
        return _Item(probe, planted, holder, prompt, answered[len(prompt) :])

    def fresh(self, make: Maker) -> str:
        for attempt in count(1):
            if (text := make()) not in self.used:
                break
            if attempt % ATTEMPTS == 0:
                self.make_up_words()
        self.used.add(text)
        return text

    def make_up_words(self) -> None:
        """Add invented words, for a text that has too few, such as a table of numbers."""
        self.vocabulary += [self.name().lower() for _ in range(ATTEMPTS)]

    def name(self) -> str:
        syllables = (self.pick(ONSETS.split()) + self.pick(VOWELS) for _ in range(2))
        return ("".join(syllables) + self.pick(ENDINGS)).title()

    def number(self) -> str:
        digits = int(self.rng.integers(4, 10)) if self.split == "train" else 6
        return str(self.rng.integers(10 ** (digits - 1), 10**digits))

    def code(self) -> str:
        return f"{self.name()[:3].upper()}-{self.rng.integers(10, 1000)}"

    def words(self, count: int) -> str:
        if not self.vocabulary:
            self.make_up_words()
        return " ".join(self.pick(self.vocabulary) for _ in range(count))

    def pick(self, choices: Sequence[Any]) -> Any:
        return choices[int(self.rng.integers(len(choices)))]

    def encode(self, text: str) -> list[int]:
        return encode_following(self.tokenizer, text)
