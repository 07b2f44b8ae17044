"""A chat prompt depends on its messages alone, and ends where the answer begins."""

import pytest

import tiny
from tam.support.templates import as_chat

ASKED = [{"role": "user", "content": "she"}]


def through(template):
    tokenizer = tiny.chat_tokenizer()
    tokenizer.chat_template = template
    return as_chat(tokenizer, ASKED)


def test_the_date_is_always_the_same():
    assert through("{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}") == "2025-01-01 she"


@pytest.mark.parametrize(
    ("ending", "prompt"),
    [
        ("<think>\n\n", "<think>\n\n</think>\n\n"),
        ("[THINK]", "[THINK]\n[/THINK]\n\n"),
        ("<think></think>", "<think></think>"),
        ("{{ 'Answer' if enable_thinking is false else 'Ponder' }}", "Answer"),
    ],
)
def test_no_answer_is_scored_inside_a_thought(ending, prompt):
    assert through(ending) == prompt
