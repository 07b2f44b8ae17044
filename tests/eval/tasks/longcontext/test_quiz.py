"""The many-fact probes of `recall`, and long documents."""

import json

import pytest
import torch

import runs
import tiny
from eval import cli
from eval.scoring.branches import Answer, Scores
from eval.tasks.longcontext import quiz


def remembering(share):
    """A reader that knows only the last `share` of its text."""

    def score(model, text, branches, score_text):
        decode = tiny.tokenizer().decode
        seen = decode(text[round(len(text) * (1 - share)) :])
        known = [decode(branch.answer) in seen for branch in branches]
        return Scores(-torch.ones(len(text) - 1), [Answer(3.0 - 2 * k, k) for k in known])

    return score


@pytest.fixture
def documents(tmp_path):
    rows = [tiny.prose(20), tiny.prose(2000, 1), tiny.prose(2000, 1), tiny.prose(2500, 2)]
    (path := tmp_path / "long.jsonl").write_text(
        "".join(json.dumps({"context": row}) + "\n" for row in rows)
    )
    return ["--data", path, "--text_field", "context", "--by_document"]


def test_the_map_shows_where_recall_fails_and_runs_pair_by_question(
    tmp_path, host, documents, monkeypatch
):
    flags = ["--model", host, "--extend", 2000, "--probes", "facts", "--lengths", "1024,2000"]
    for name, share in (("half", 0.5), ("all", 1)):
        monkeypatch.setattr(quiz, "score_branches", remembering(share))
        result = runs.evaluate("recall", tmp_path / name, *flags, *documents)
        if name == "half":
            scores = result["metrics"]
    assert result["settings"]["documents"] == 2
    assert [scores[f"facts_exact_2000_depth_{depth}"] for depth in (0.1, 0.9)] == [0, 1]
    assert scores["facts_loss"] == pytest.approx(3 - 2 * scores["facts_exact"])
    assert scores["filler_loss"] == pytest.approx(1)
    assert (tmp_path / "half/recall_facts.png").exists()

    both = runs.evaluate("compare", tmp_path / "both", tmp_path / "half", tmp_path / "all")
    paired = {row["measure"]: row for row in both["tasks"]["recall"]["paired"]}
    exact = paired["facts_exact"]
    assert (exact["n"], exact["test"]) == (2 * 4 * (2 + 3), "exact McNemar")
    assert 0 < exact["low"] < exact["mean"] == pytest.approx(1 - scores["facts_exact"])
    assert paired["multihop_loss"]["n"] == 10


def test_runs_with_other_wordings_are_not_paired(tmp_path, host, text, refusal):
    flags = ["--model", host, "--extend", 400, "--data", text, "--probes", "multikey"]
    for wordings in ("validation", "test"):
        runs.evaluate(
            "recall", tmp_path / wordings, *flags, "--lengths=400", "--wordings", wordings
        )
    folders = (tmp_path / "validation", tmp_path / "test")
    assert "different questions" in refusal(cli.main, "compare", *folders, "--out", tmp_path)


def test_perplexity_by_document_reads_each_long_row_from_its_start(
    tmp_path, host, documents, refusal
):
    flags = ["--model", host, *documents, "--by_position", "--bin_size", 32]
    scores = runs.evaluate("perplexity", tmp_path, *flags)["metrics"]
    model = tiny.model("gpt_neox")
    rows = (tiny.prose(2000, 1), tiny.prose(2500, 2))
    ids = torch.tensor([tiny.tokenizer()(row).input_ids[:128] for row in rows])
    later = ids.masked_fill(torch.arange(128) < 32, -100)
    for name, labels in (("perplexity", ids), ("perplexity_from_32", later)):
        assert scores[name] == pytest.approx(model(ids, labels=labels).loss.exp().item(), 1e-4)
    too_long = [*flags, "--extend", 9000, "--max_length", 9000, "--out", tmp_path]
    assert "all 3 are shorter" in refusal(cli.main, "perplexity", *too_long)
