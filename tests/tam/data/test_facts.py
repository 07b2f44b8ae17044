"""Planted facts, and what keeps training apart from tests."""

import re
from itertools import combinations
from typing import get_args

import pytest

import tiny
from tam import TamError
from tam.data.facts import plant
from tam.data.wordings import WORDINGS, Probe

COUNTS = dict.fromkeys(get_args(Probe), 5)


def planted(split, seed=0, length=2500):
    filler = tiny.tokenizer()(tiny.prose(4000)).input_ids
    return filler, plant(tiny.tokenizer(), filler, length, COUNTS, split, [seed])


@pytest.mark.parametrize("split", WORDINGS)
def test_each_answer_stands_once_in_the_text_where_its_question_says(split):
    filler, (tokens, is_filler, questions) = planted(split)
    decode = tiny.tokenizer().decode
    assert tokens[is_filler].tolist() == filler[: is_filler.sum()]
    assert len(tokens) + max(len(q.prompt) + len(q.answer) for q in questions) == 2500
    assert [q.probe for q in questions] == [probe for probe in COUNTS for _ in range(5)]
    for question in questions:
        answer = decode(question.answer)
        assert answer in decode(tokens[question.position : question.known_at]).split("\n")[1]
        assert answer not in decode(question.prompt)
        if split != "train":  # whose few short values can be parts of others
            assert decode(tokens).count(answer) == 1


def test_the_second_hop_leads_to_the_answer():
    _, (tokens, _, questions) = planted("test")
    text = tiny.tokenizer().decode(tokens)
    for question in questions[-5:]:
        key = tiny.tokenizer().decode(question.prompt).split()[1]
        (other,) = re.findall(rf"{key} shares an account with (\w+)", text)
        assert f"{other} pays from account{tiny.tokenizer().decode(question.answer)}." in text


def test_splits_share_no_wording_and_no_fact():
    def word_triples(split):
        wordings = [w for own in WORDINGS[split].values() for w in own]
        lines = (text.lower().split() for w in wordings for text in (*w.facts, w.question))
        return {tuple(words[i : i + 3]) for words in lines for i in range(len(words) - 2)}

    for first, second in combinations(WORDINGS, 2):
        shared = word_triples(first) & word_triples(second)
        assert {t for t in shared if sum("{" not in word for word in t) > 1} == set()
        answers = ({tuple(q.answer) for q in planted(s)[1].questions} for s in (first, second))
        assert not set.intersection(*answers)


def test_facts_that_leave_no_room_for_text_are_refused():
    with pytest.raises(TamError, match="20 questions and their facts take"):
        planted("test", length=300)
