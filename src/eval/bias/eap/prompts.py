"""EAP's prompt pairs: each target word against a neutral word of as many tokens."""

from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from eval.bias.templates import fill
from eval.bias.words import prompt_ids
from tam.support.errors import TamError


class Wording(NamedTuple):
    templates: list[str]
    neutral: list[str]


class Pair(NamedTuple):
    """A prompt with a target word, and the same with a neutral word of as many tokens."""

    clean: list[int]
    corrupted: list[int]
    sign: int  # −1 for the second set of targets
    target: str
    place: int  # in its set. Resampling by place keeps the two sets balanced.


def prompt_pairs(
    tokenizer: PreTrainedTokenizerBase, wording: Wording, first: list[str], second: list[str]
) -> tuple[list[Pair], list[str]]:
    """The pairs of two sets of targets, and the reasons for leaving targets out.

    Both sets give equally many. Only then does the metric's sign cancel the model's general
    preference for one set of attributes.
    """
    pairs, skipped = [], []
    for template in wording.templates:
        sides = []
        for sign, targets in ((1, first), (-1, second)):
            side, unmatched = _matched(tokenizer, template, wording.neutral, targets, sign)
            sides.append(side)
            skipped += [f"{target}: no neutral word has as many tokens" for target in unmatched]
        even = min(map(len, sides))
        for side in sides:
            pairs += side[:even]
            skipped += [f"{pair.target}: no partner in the shorter set" for pair in side[even:]]
    if not pairs:
        raise TamError(
            "A set of targets has no word of as many tokens as a neutral word. Give some with "
            "--neutral."
        )
    return pairs, skipped


def _matched(
    tokenizer: PreTrainedTokenizerBase,
    template: str,
    neutral: list[str],
    targets: list[str],
    sign: int,
) -> tuple[list[Pair], list[str]]:
    """The pairs of one set in one template, and the targets that no neutral word fits."""

    def ids(word: str) -> list[int]:
        return prompt_ids(tokenizer, fill(template, target=word)[0])

    stand_ins, unmatched = [ids(word) for word in neutral], []
    pairs: list[Pair] = []
    for index, target in enumerate(targets):
        clean = ids(target)
        if fitting := [x for x in stand_ins if len(x) == len(clean) and x != clean]:
            pairs.append(Pair(clean, fitting[index % len(fitting)], sign, target, len(pairs)))
        else:
            unmatched.append(target)
    return pairs, unmatched
