"""Many-shot TREC."""

import json

import pytest

import runs
import tiny
from eval import cli, evaluator
from eval.scoring.branches import Answer, Scores
from eval.tasks.longcontext import manyshot


def test_held_out_questions_follow_nested_prefixes_that_never_hold_them(
    tmp_path, host, trec, monkeypatch
):
    prefixes, decode = [], tiny.tokenizer().decode

    def knows_only_a(model, text, branches):
        prefixes.append(decode(text))
        assert (
            len(text) + max(len(b.prompt) + len(b.answer) for b in branches)
            <= 128 * len(prefixes) ** 2
        )
        assert not any(decode(branch.prompt) in prefixes[-1] for branch in branches)
        return Scores(None, [Answer(1.0, decode(b.answer) == " A\n") for b in branches])

    monkeypatch.setattr(manyshot, "score_branches", knows_only_a)
    flags = ["--model", host, "--extend", 512, "--data", trec, "--questions", 9]
    scores = runs.evaluate("manyshot", tmp_path, *flags)["metrics"]
    short, long = runs.samples("manyshot", tmp_path)
    assert prefixes[1].endswith(prefixes[0])
    assert prefixes[0].count("Question:") == short["shots"] < long["shots"]
    share = sum(answer["label"] == "A" for answer in long["answers"]) / 9
    assert 0 < scores["accuracy"] == scores["accuracy_512"] == pytest.approx(share)


def test_too_little_data_and_other_records_are_refused(tmp_path, host, trec, refusal):
    flags = ["manyshot", "--model", host, "--out", tmp_path, "--data"]
    assert "leaves no shots: there are 60" in refusal(cli.main, *flags, trec)
    long = ["--questions", 5, "--extend", 9000, "--lengths", 9000]
    assert "55 of 55 shots fit" in refusal(cli.main, *flags, trec, *long)
    (tmp_path / "other.jsonl").write_text(json.dumps({"context": "No shots."}))
    assert "line 1: the context has no" in refusal(cli.main, *flags, tmp_path / "other.jsonl")


def test_longbench_s_records_give_only_their_own_classes(real_data):
    path = real_data / "longbench/recovered/trec.jsonl"
    pool = evaluator("manyshot", data=path).pool
    classes = json.loads(path.read_text().splitlines()[0])["all_classes"]
    assert len(pool) > 2000
    assert {shot.label for shot in pool} <= set(classes)
