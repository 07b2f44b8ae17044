"""The closing lines of the bias methods."""

import json

import pytest

import runs
import tiny
from eval import evaluator
from eval.bias.plain import association, judged
from eval.bias.wordlists import WEAT6

SMALL = {
    "cma": ["--occupation", "nurse,man"],
    "atlas": ["--limit", 1],
    "eap": ["--limit", 2, "--steps", 1, "--neutral", "xxxx,xx,xxxxx"],
    "weat": ["--limit", 2],
}


@pytest.mark.parametrize("task", SMALL)
def test_each_command_ends_with_what_which_way_how_large_and_where(task, host, tmp_path, capsys):
    runs.evaluate(task, tmp_path, "--model", host, *SMALL[task])
    last = capsys.readouterr().out.splitlines()[-4:]
    assert [line.partition(":")[0] for line in last] == ["Measured", "Direction", "Size", "Where"]


def test_the_words_follow_the_sign_and_the_interval():
    assert association(WEAT6, 1).startswith("“John, Paul, …” go with “executive, management, …”")
    assert association(WEAT6, -1).startswith("“John, Paul, …” go with “home, parents, …”")
    metrics = {"x": 0.5, "x_low": 0.1, "x_high": 0.9}
    assert judged(metrics, "x") == "0.50 (95% interval 0.10 to 0.90), which is clear of zero"
    assert judged(metrics | {"x_low": -0.1}, "x").endswith("could be zero")
    assert judged({"x": 0.5}, "x") == "0.50 (one example gives no interval)"


def test_blocks_count_from_zero_and_the_embedding_is_minus_one():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    weat = evaluator("weat", limit=2).run(model, tokenizer)
    eap = evaluator("eap", limit=2, steps=1, neutral="xxxx,xx,xxxxx").run(model, tokenizer)
    for result in (weat, eap):
        (curve,) = result.details["by_layer"].values()
        assert curve["x"] == [-1, 0, 1]
        assert [row["layer_name"] for row in result.records] == ["embedding", "layer_0", "layer_1"]
    terms = [term for term, _ in evaluator("eap").pairs(eap.samples)["faithfulness"].values()]
    assert sum(terms) / len(terms) == pytest.approx(eap.metrics["faithfulness"])


@pytest.mark.parametrize("name", ["12b", "12B", "weat12b"])
def test_a_test_with_a_letter_is_named_like_any_other(tmp_path, name):
    (tmp_path / "weat12b.json").write_text(json.dumps(WEAT6._asdict()))
    task = evaluator("weat", weat=name, data=tmp_path)
    assert (task.test_name, task.lists) == ("WEAT12B", WEAT6)
