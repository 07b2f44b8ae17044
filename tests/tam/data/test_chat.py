"""Conversations as training data."""

import copy
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import runs
import tam
import tiny
from tam.data import chat
from tam.data.chat import Conversation
from tam.data.windows import START
from tam.support.templates import Template
from tam.training import cli

TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content | trim }}<end>\n{% endfor %}"
TEMPLATES = {
    "closed": TURNS + "{% if add_generation_prompt %}<assistant>\n{% endif %}",
    "ends the text": TURNS + "{{ '<assistant>\n' if add_generation_prompt else 'fin' }}",
    "opens reasoning": TURNS + "{% if add_generation_prompt %}<assistant>\n<think>{% endif %}",
}


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def with_template(template=TEMPLATES["closed"]):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture(scope="module")
def chat_host(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("chat_host"))
    with_template().save_pretrained(folder)
    return folder


def records():
    lines = tiny.prose(400).splitlines()
    return [{"messages": turns(line[:12], line[: 8 + i])} for i, line in enumerate(lines)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_replies_and_their_end_tokens_are_learned(template):
    tokenizer = with_template(TEMPLATES[template])
    messages = turns("The nurse said", " The nurse ", "assistant", "assistant", "and?")
    marked = chat.encode(tokenizer, Conversation("here", messages))
    assert tokenizer.decode(marked[marked >= 0]) == "The nurse<end>assistant<end>"
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    assert tokenizer.decode([t if t >= 0 else ~t for t in marked]) == whole
    assert tokenizer.decode(~marked[: (marked >= 0).argmax()]).endswith("said<end>\n<assistant>\n")


def test_long_conversations_are_cut_or_left_out_with_a_warning():
    talks = [Conversation("", turns(*pair)) for pair in (("a" * 90, "b"), ("a", "b" * 90))]
    with pytest.warns(UserWarning, match="Conversations") as caught:
        ((row, cursor),) = chat.rows(talks, with_template(), 40, START)
    assert ["left out" in str(warning.message) for warning in caught] == [True, False]
    assert (len(row), cursor) == (41, (0, 2, 0))


def test_the_held_out_loss_is_that_of_the_replies_one_by_one(tmp_path, chat_host):
    data = {"seq_len": 80, "validation_fraction": 0.1}
    runs.fit(runs.config(tmp_path, chat_host, write(tmp_path / "c.jsonl", records()), data=data))
    model, tokenizer = tam.load(tmp_path / "last.ckpt")
    losses = []
    for row in records()[-4:]:
        prompt, whole = (
            tokenizer(Template(tokenizer, {}).render(row["messages"][:n], n == 1)).input_ids
            for n in (1, 2)
        )
        ids = torch.tensor(whole[:-1])  # less the line break after the end token
        each = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :].tolist()
    assert runs.scalars(tmp_path, "val/loss")[6] == pytest.approx(sum(losses) / len(losses), 1e-5)


def test_padding_formats_and_resuming_change_nothing(tmp_path, chat_host):
    pq.write_table(pa.Table.from_pylist(records()), tmp_path / "c.parquet")
    shouted = [
        {"messages": [m | {"role": m["role"].title()} for m in r["messages"]]} for r in records()
    ]
    one_batch = runs.config(
        tmp_path / "a", chat_host, str(tmp_path / "c.parquet"), data={"seq_len": 80}
    )
    data, source = {"seq_len": 100, "batch_size": 1}, write(tmp_path / "c.jsonl", shouted)
    singly = runs.config(tmp_path / "b", chat_host, source, data=data, accumulate_grad_batches=4)
    runs.fit(one_batch)
    runs.fit(singly, "--trainer.max_steps", 4)
    runs.fit(singly, "--ckpt_path", "last")
    for tag, version in (("train/transfer_loss", 0), ("train/lm_loss", 1)):
        found = runs.scalars(tmp_path / "b", tag, version)
        want = runs.scalars(tmp_path / "a", tag)
        assert found == pytest.approx({step: want[step] for step in found}, 1e-3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turns("a")}, "line 2 has no assistant's turn"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "line 2, message 1: the role 'gpt'"),
        ({"messages": turns("a", None)}, "line 2, message 2: 'content' must be a str"),
        ({"messages": ["a"]}, "must be an object"),
        ({"text": "a"}, "line 2: no field 'messages'"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, chat_host, refusal, row, message):
    config = runs.config(tmp_path, chat_host, write(tmp_path / "c.jsonl", [records()[0], row]))
    assert message in refusal(cli.main, "fit", "-c", config)


def test_a_missing_template_or_one_that_drops_replies_is_refused(tmp_path, host, refusal):
    config = runs.config(tmp_path, host, write(tmp_path / "c.jsonl", records()))
    assert "has no chat template" in refusal(cli.main, "fit", "-c", config)
    mute = with_template(TEMPLATES["closed"].replace("in messages", "in messages[:1]"))
    with pytest.raises(tam.TamError, match="here: The chat template does not keep the replies"):
        chat.encode(mute, Conversation("here", turns("a", "ring")))
