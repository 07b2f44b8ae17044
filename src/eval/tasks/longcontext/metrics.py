"""The answer metrics of LongBench and SCROLLS, quirks included, each from 0 to 1."""

import logging
import re
import string
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import Any

from rouge import Rouge

# LongBench's list. It has 》 but not 《.
CHINESE_PUNCTUATION = (
    "！？｡。＂＃＄％＆＇（）＊＋，－／：；＜＝＞＠［＼］＾＿｀｛｜｝～｟｠｢｣､、〃》「」『』【】"
    "〔〕〖〗〘〙〚〛〜〝〞〟〰〾〿–—‘’‛“”„‟…‧﹏"
)
_DROP_ASCII = str.maketrans("", "", string.punctuation)
_DROP_ALL = str.maketrans("", "", string.punctuation + CHINESE_PUNCTUATION)
ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")


class Unscorable(Exception):
    """LongBench's ROUGE package gave up on this pair, which the protocol scores as 0."""


def squad_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_DROP_ASCII)).split()


def _f1(predicted: Sequence[str], gold: Sequence[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0


def token_f1(prediction: str, gold: str, words: Callable[[str], list[str]] = squad_words) -> float:
    return _f1(words(prediction), words(gold))


def exact_match(
    prediction: str, gold: str, words: Callable[[str], list[str]] = squad_words
) -> float:
    return float(words(prediction) == words(gold))


def chinese_f1(prediction: str, gold: str) -> float:
    def words(text: str) -> list[str]:
        cleaned = ("".join(w.lower().translate(_DROP_ALL).split()) for w in _jieba().cut(text))
        return [word for word in cleaned if word]

    return _f1(words(prediction), words(gold))


def rouge_l(prediction: str, gold: str) -> float:
    """Return ROUGE-L by the `rouge` package, which is case-sensitive and splits at full stops."""
    try:
        return Rouge(["rouge-l"]).get_scores([prediction], [gold], avg=True)["rouge-l"]["f"]
    except (ValueError, RecursionError) as error:  # no words; a sentence of about 1,000
        raise Unscorable from error


def chinese_rouge_l(prediction: str, gold: str) -> float:
    return rouge_l(" ".join(_jieba().cut(prediction)), " ".join(_jieba().cut(gold)))


def number_match(prediction: str, gold: str) -> float:
    """Return the share of the prediction's numbers that equal the gold answer's number."""
    numbers, wanted = re.findall(r"\d+", prediction), re.findall(r"\d+", gold)[:1]
    return sum(number in wanted for number in numbers) / len(numbers) if numbers else 0.0


def classification(prediction: str, gold: str, classes: Sequence[str]) -> float:
    named, kept, skip = [name for name in classes if name in prediction], [], False
    for name in named:
        # The original removes from the list that it iterates, so it never looks at the next entry.
        skip = not skip and name != gold and name in gold
        if not skip:
            kept.append(name)
    return 1 / len(kept) if gold in kept else 0.0


def edit_similarity(prediction: str, gold: str) -> float:
    lines = prediction.lstrip("\n").split("\n")
    code = next((line for line in lines if not any(m in line for m in ("`", "#", "//"))), "")
    return round(100 * SequenceMatcher(None, code, gold).ratio()) / 100


def best_rouges(prediction: str, golds: Sequence[str]) -> dict[str, float]:
    """Return SCROLLS's ROUGE: `rouge-score`, unstemmed, with the best reference for each type."""
    scores = [_rouge_scorer().score(gold, prediction) for gold in golds]
    return {kind: max(score[kind].fmeasure for score in scores) for kind in ROUGE_TYPES}


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    return RougeScorer(list(ROUGE_TYPES), tokenizer=DefaultTokenizer(use_stemmer=False))


@cache
def _jieba() -> Any:
    with warnings.catch_warnings():  # about its own use of old Python features
        warnings.simplefilter("ignore")
        import jieba
    jieba.setLogLevel(logging.WARNING)
    return jieba
