"""Scoring saved predictions, and the averages of their scores."""

import json

import pytest

import runs
from eval import evaluator
from eval.tasks.longcontext import longbench, scrolls


def test_saved_predictions_give_the_published_scores(real_data, tmp_path):
    folder = real_data / "longbench/scored/llama2-7b-chat-4k"
    got = runs.evaluate("longbench", tmp_path, "--predictions", folder)["metrics"]
    want = json.loads((folder / "result.json").read_text())
    assert len(got) == 18
    assert {task: round(score, 2) for task, score in got.items()} == {
        task: want[task] for task in got
    }


def test_what_rouge_cannot_score_is_counted(tmp_path, write_jsonl):
    write_jsonl(tmp_path / "qmsum.jsonl", [{"pred": p, "answers": ["a b"]} for p in ("", "a b")])
    result = runs.evaluate("longbench", tmp_path / "out", "--predictions", tmp_path)
    assert result["metrics"] == {"qmsum": pytest.approx(50)}
    assert result["details"]["tasks"]["qmsum"]["unscorable"] == 1


def test_the_overall_score_is_the_mean_of_six_categories(tmp_path, write_jsonl):
    for task in longbench.TASKS:
        right = task in ("lcc", "qasper")
        write_jsonl(
            tmp_path / f"{task}.jsonl",
            [{"pred": "7" if right else "x", "answers": ["7"], "all_classes": ["7"]}],
        )
    averages = runs.evaluate("longbench", tmp_path / "out", "--predictions", tmp_path)["details"][
        "averages"
    ]
    assert averages["overall_en"] == pytest.approx((50 + 100 / 3) / 6)
    assert averages["overall_zh"] == pytest.approx(50 / 6)


def test_the_scrolls_score_is_the_mean_of_its_tasks(tmp_path, write_jsonl):
    for index, task in enumerate(scrolls.TASKS):
        rows = [
            {"pred": "red ring" if i < index else "x", "answers": ["red ring"]} for i in range(8)
        ]
        write_jsonl(tmp_path / f"{task}.jsonl", rows)
    result = runs.evaluate("scrolls", tmp_path / "out", "--predictions", tmp_path)
    assert result["details"]["averages"]["overall"] == pytest.approx(100 * 3 / 8)


def test_scrolls_averages_each_rouge_before_the_geometric_mean(tmp_path, write_jsonl):
    rows = [{"pred": "a b c d", "answers": ["a b x y", "d c b a"]}, {"pred": "x", "answers": ["y"]}]
    write_jsonl(tmp_path / "qmsum.jsonl", rows)
    got = runs.evaluate("scrolls", tmp_path / "out", "--predictions", tmp_path)["metrics"]
    assert got == {"qmsum": pytest.approx(100 * (1 / 2 * 1 / 6 * 1 / 4) ** (1 / 3))}


def test_the_table_gives_each_task_s_standard_error(tmp_path, write_jsonl):
    write_jsonl(tmp_path / "qasper.jsonl", [{"pred": p, "answers": ["x"]} for p in "xy"])
    (table,) = evaluator("longbench", predictions=tmp_path).run(None, None).tables
    assert table.rows == [("qasper", 2, "50.00", pytest.approx(50), None, None, 0)]
