"""What is learned from a conversation is what the assistant said, under any chat template."""

import copy
import json
from functools import cache

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tam
import tiny
from tam.data import chat
from tam.data.chat import Conversation
from tam.data.corpus import Files

# In the manner of each family's: where the system prompt goes, what is trimmed, how turns end.
MISTRAL = (
    "<s>{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if system and loop.last %}{{ system }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
)
GEMMA = (
    "{% for m in messages if m.role != 'system' %}"
    "<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content | trim }}</s>\n{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
QWEN = (
    "{% if tools %}<turn>system\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}{% if loop.last %}<think>\n"
    "{{ m.reasoning_content or (parts[0].split('<think>')[-1].strip() if parts[1:] else '') }}"
    "{{ '\n' }}</think>\n\n{% endif %}{{ parts[-1].lstrip('\n') }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
MARKED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{%- generation -%}<turn>assistant\n"
    "{{ m.content }}</s>{{ '\n' }}{%- endgeneration -%}{% else %}<turn>{{ m.role }}\n"
    "{{ m.content }}</s>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
OWN = {"mistral": MISTRAL, "gemma": GEMMA, "qwen3": QWEN, "marked": MARKED}
OWN["end after the marks"] = MARKED.replace(
    "</s>{{ '\n' }}{%- endgeneration -%}", "{%- endgeneration -%}</s>{{ '\n' }}"
)
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"]
TRAPS = [
    "yes", "assistant", "user", "model", "system", "a", "é", "\n", " ", "</s>", "<turn>", "[INST]",
    "[/INST]", "<|im_end|>", "<|im_start|>", "</s>\n<turn>assistant\n", "{{ 1 }}", "\U000f0000",
    "<|im_end|>\n<|im_start|>assistant\n",
]  # fmt: skip
words = st.lists(st.sampled_from(TRAPS), max_size=5).map("".join)
replies = words.map(str.strip).filter(bool)


@cache
def tokenizer_of(name):
    if name in REAL:
        return AutoTokenizer.from_pretrained(name)
    made = copy.deepcopy(tiny.tokenizer())
    made.add_tokens(["<s>", "</s>", "<turn>", "[INST]", "[/INST]"], special_tokens=True)
    made.chat_template = OWN[name]
    return made


def read(name, messages, **fields):
    """The whole text, and each run of learned tokens."""
    tokenizer = tokenizer_of(name)
    row = chat.encode(tokenizer, Conversation.of({"messages": messages, **fields}, "here")).tolist()
    runs = [[]]
    for token in row:
        runs[-1].append(token) if token >= 0 else runs.append([])
    whole = tokenizer.decode([max(token, ~token) for token in row])
    return whole, [tokenizer.decode(run).strip() for run in runs if run]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.mark.parametrize("name", [*OWN, *(pytest.param(x, marks=pytest.mark.hub) for x in REAL)])
@settings(max_examples=60)
@given(st.none() | replies, st.lists(st.tuples(words, replies), min_size=1, max_size=4))
def test_the_learned_tokens_are_the_replies_and_their_end_marks(name, system, exchanges):
    messages = [say("system", system)] if system else []
    for question, reply in exchanges:
        messages += [say("user", question), say("assistant", reply)]
    end = "<|im_end|>" if name in REAL else "</s>"
    assert read(name, messages)[1] == [reply + end for _, reply in exchanges]


@pytest.mark.parametrize("name", OWN)
def test_a_reply_of_weight_zero_is_read_and_not_learned(name):
    talk = [say("user", "2+2?"), say("assistant", "5", weight=0), say("user", "No.")]
    whole, learned = read(name, [*talk, say("assistant", "4", weight=1)])
    assert ("5</s>" in whole, learned) == (True, ["4</s>"])


def test_the_templates_marks_say_what_is_learned():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} {% else %}A:"
        "{% generation %}{{ m.content }} ###{% endgeneration %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}A:{% endif %}"
    )
    row = chat.encode(tokenizer, Conversation("", [say("user", "?"), say("assistant", "A: no")]))
    assert tokenizer.decode(row[row >= 0]) == "A: no ###"


def test_reasoning_is_learned_where_the_template_keeps_it():
    first, last = (say("assistant", f"<think>\n{x}\n</think>\n\nyes") for x in ("early", "late"))
    _, learned = read("qwen3", [say("user", "?"), first, say("user", "?"), last])
    assert learned == ["yes</s>", "<think>\nlate\n</think>\n\nyes</s>"]


def test_replies_that_follow_each_other_are_each_learned():
    talk = [say("user", "?"), say("assistant", "one"), say("assistant", "two")]
    assert read("gemma", talk)[1] == ["one</s>", "two</s>"]


def calling(arguments):
    call = {"type": "function", "function": {"name": "measure", "arguments": arguments}}
    talk = [say("user", "How wide?"), say("assistant", None, tool_calls=[call]), say("tool", "9")]
    return {"messages": [*talk, say("assistant", "Nine.")], "tools": [{"name": "gauge"}]}


def test_tools_reach_the_template_and_their_calls_are_learned():
    whole, learned = read("qwen3", **calling({"end": "</s>"}))
    assert "gauge" in whole
    assert learned == [
        '<call>{"name": "measure", "arguments": {"end": "</s>"}}</call></s>',
        "Nine.</s>",
    ]
    assert read("qwen3", **calling('{"end": "</s>"}')) == (whole, learned)
    with pytest.raises(tam.TamError, match="has no place for tools"):
        read("gemma", **calling({}))


def test_other_fields_reach_the_template_but_not_its_options():
    tokenizer = copy.deepcopy(tokenizer_of("gemma"))
    tokenizer.chat_template = "{{ mood }}{{ tone }}{{ messages[0].name }}{{ eos_token }}" + GEMMA
    record = {"messages": [say("user", "?", name="Ann"), say("assistant", "!")], "mood": "calm"}
    record |= {"chat_template_kwargs": {"tone": "dry"}, "tokenize": True, "eos_token": "x"}
    row = chat.encode(tokenizer, Conversation.of(record, ""))
    assert tokenizer.decode(~row[row < 0]).startswith("calmdryAnn<end>")


def by_column(record):
    names = ("role", "content", "tool_calls")
    return record | {"messages": {x: [m.get(x) for m in record["messages"]] for x in names}}


def in_parts(record):
    def parts(content):
        return (
            [{"type": "text", "text": x} for x in (content[:1], content[1:])] if content else None
        )

    return record | {"messages": [m | {"content": parts(m["content"])} for m in record["messages"]]}


def as_text(record):
    return {name: json.dumps(value) for name, value in record.items()}


@pytest.mark.parametrize("form", [dict, by_column, in_parts, as_text])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.txt", "a.dat", "pretty.txt"])
def test_every_form_and_ending_gives_the_same_conversations(tmp_path, form, name):
    records = [calling({"ring": 2}), calling({"width": 3})]
    path, saved = tmp_path / name, list(map(form, records))
    if name.endswith("parquet"):
        datasets.Dataset.from_list(saved).to_parquet(path)
    else:
        path.write_text(
            json.dumps(saved, indent=1) if "pretty" in name else "\n".join(map(json.dumps, saved))
        )
    corpus = Files(path, "text")
    assert corpus.holds_chats()
    assert [x[1:] for x in corpus.conversations("train")] == [
        Conversation.of(x, "")[1:] for x in records
    ]


def test_the_work_grows_with_the_turns_and_not_with_their_square(monkeypatch):
    tokenizer, rendered = tokenizer_of("qwen3"), []
    render = tokenizer.apply_chat_template
    spy = lambda messages, **options: rendered.append(len(messages)) or render(messages, **options)  # noqa: E731
    monkeypatch.setattr(tokenizer, "apply_chat_template", spy)
    assert len(read("qwen3", [say("user", "?"), say("assistant", "!")] * 200)[1]) == 200
    assert sum(rendered) < 4 * 400
