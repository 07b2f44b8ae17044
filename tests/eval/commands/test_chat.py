import io
import signal

import pytest
import torch

import tiny
from eval import Conversation, cli
from eval.commands.chat.command import Chat
from eval.scoring.branches import SharedText


def conversation(monkeypatch, lines, tokenizer=None, **settings):
    """What the model is sent in each turn. It always replies "ok"."""
    tokenizer, sent = tokenizer or tiny.chat_tokenizer(), []
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    monkeypatch.setattr(
        Conversation, "_reply", lambda _, ids, __: sent.append(tokenizer.decode(ids)) or ["ok"]
    )
    with pytest.raises(EOFError):
        Chat().converse(Conversation(tiny.model(), tokenizer, **{"max_new_tokens": 8, **settings}))
    return sent


@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ({}, "<user>1<assistant>ok<user>2<assistant>ok<user>3<assistant>"),
        ({"history": False}, "<user>3<assistant>"),
        ({"window": 3}, "<user>2<assistant>ok<user>3<assistant>"),
        ({"window": 2}, "<user>3<assistant>"),
        ({"history": False, "system": "S"}, "<system>S<user>3<assistant>"),
        ({"max_length": 60, "system": "S"}, "<system>S<user>2<assistant>ok<user>3<assistant>"),
    ],
)
def test_what_each_history_setting_sends(monkeypatch, settings, last):
    assert conversation(monkeypatch, ["1", "", "2", "3"], **settings)[-1] == last


def test_a_model_without_a_template_gets_a_plain_one(monkeypatch):
    sent = conversation(monkeypatch, "12", tiny.tokenizer(), system="S")
    assert sent[-1] == "System: S\nUser: 1\nAssistant: ok\nUser: 2\nAssistant:"


def test_an_overlong_message_is_refused_and_forgotten(monkeypatch, capsys):
    assert conversation(monkeypatch, ["x" * 200, "2"]) == ["<user>2<assistant>"]
    assert "Shorten it" in capsys.readouterr().err


def test_a_reply_streams_whole_characters_and_stops_at_the_next_turn(monkeypatch):
    script = iter(tiny.tokenizer()(" é\nUse it\nUser: more").input_ids)
    monkeypatch.setattr(SharedText, "next_logits", lambda *_: torch.eye(tiny.VOCAB)[next(script)])
    pieces = list(Conversation(tiny.model(), tiny.tokenizer(), max_new_tokens=50).stream("hi"))
    assert pieces[0] == "é"
    assert "".join(pieces) == "é\nUse it"


@pytest.mark.parametrize("ending", [EOFError, KeyboardInterrupt])
def test_chat_leaves_cleanly(monkeypatch, checkpoint, capsys, ending):
    lines = ["The ring"]

    def typed(_):
        if not lines:
            raise ending
        return lines.pop()

    monkeypatch.setattr("builtins.input", typed)
    cli.main(["chat", "--model", checkpoint, "--max_new_tokens", "5", "--temperature", "1"])
    assert capsys.readouterr().out.count("Model: ") == 1


def typed_into(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))


@pytest.mark.parametrize(
    ("typed", "flags", "words"),
    [
        (b"caf\xe9\nhi\n", [], "1 of 2 messages got no answer"),
        (b"x" * 300, [], "1 of 1 messages got no answer"),
        (b"hi\n", ["--system", "x" * 300], "--system takes"),
        (b"hi\n", ["--system", "caf\udce9"], "--system holds the byte 0xe9"),
        (b"hi\n", ["--seed", 2**64], "--seed is over the limit"),
        (b"hi\n", ["--seed=-1"], "--seed must be"),
    ],
)
def test_chat_names_what_is_wrong_and_fails(monkeypatch, host, refusal, typed, flags, words):
    typed_into(monkeypatch, typed)
    assert words in refusal(cli.main, "chat", "--model", host, "--max_new_tokens=2", *flags)


def test_the_least_temperature_is_greedy(monkeypatch, host, capsys):
    printed = []
    for temperature in ("0", "1e-320"):
        typed_into(monkeypatch, b"hi\n")
        cli.main(["chat", "--model", host, "--max_new_tokens=5", "--temperature", temperature])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]


def test_a_stopped_chat_claims_to_have_saved_nothing(monkeypatch, host, capsys):
    monkeypatch.setattr("builtins.input", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        cli.main(["chat", "--model", host])
    assert capsys.readouterr().err.splitlines()[-1] == "Interrupted by SIGTERM."
