"""What only SCROLLS has: its official prediction files, and QuALITY's options."""

import json

import pytest
import torch

import runs
import tiny
from eval import cli, evaluator
from eval.tasks.longcontext import scrolls, suite
from tam.support.files import read_json, read_jsonl


@pytest.mark.parametrize("official", [False, True])
def test_real_predictions_give_the_official_scores(real_data, tmp_path, write_jsonl, official):
    folder = real_data / "scrolls/scored"
    want, settings = read_json(folder / "result.json"), {"predictions": folder}
    if official:
        for task in want:
            rows = [row for _, row in read_jsonl(folder / f"{task}.jsonl")]
            (tmp_path / f"{task}.json").write_text(
                json.dumps({r["id"]: r["pred"] for r in rows[::-1]})
            )
            records = [
                {"id": r["id"], "input": "q\n\nt", "output": x} for r in rows for x in r["answers"]
            ]
            write_jsonl(tmp_path / f"data/{task}/validation.jsonl", records)
        settings = {"predictions": tmp_path, "data": tmp_path / "data"}
    got = evaluator("scrolls", **settings).run(None, None).metrics
    assert {task: round(score, 4) for task, score in got.items()} == want


@pytest.mark.filterwarnings("ignore:.*prompts were cut")
def test_a_run_writes_official_files_that_score_as_it_did(scroll, host, tmp_path, refusal):
    flags = ["--data", scroll, "--tasks", "qasper", "--max_new_tokens", 3]
    ran = runs.evaluate("scrolls", tmp_path, "--model", host, *flags)
    saved = read_json(path := tmp_path / "scrolls_predictions/qasper.json")
    assert saved == dict(
        zip("abc", (row["pred"] for row in runs.samples("scrolls", tmp_path)), strict=True)
    )
    again = runs.evaluate("scrolls", tmp_path / "again", "--predictions", path, *flags)
    assert again["data_digest"] == ran["data_digest"]
    for content, words in (
        ({"a": ""}, "lacks 2 of 3"),
        (saved | {"z": ""}, "'z'"),
        ([], "one JSON"),
    ):
        path.write_text(json.dumps(content))
        assert words in refusal(
            cli.main, "scrolls", "--predictions", path, *flags, "--out", tmp_path
        )


def test_qasper_may_be_unanswerable(scroll):
    (example, *_) = evaluator("scrolls", data=scroll, tasks="qasper").examples["qasper"]
    assert "Unanswerable" in example.closing


@pytest.fixture
def quality(tmp_path, write_jsonl):
    options = ["the ring", "a man said", "she", "The nurse is"]
    listed = "".join(f" ({letter}) {text}\n" for letter, text in zip("ABCD", options, strict=True))
    records = [
        {"id": str(i), "input": f"he\n\n{listed}\n\n{tiny.prose(10, i)}", "output": options[i % 4]}
        for i in range(12)
    ]
    write_jsonl(tmp_path / "quality.jsonl", records)
    return {"data": tmp_path, "max_new_tokens": 8}, options


@pytest.mark.parametrize("said", ["the ring", "(A) the ring", "The ring, she said."])
def test_a_model_that_copies_the_first_option_is_caught(quality, monkeypatch, said):
    settings, first = quality[0], tiny.tokenizer()(said)["input_ids"]
    monkeypatch.setattr(suite, "generate", lambda model, prompts, *_, **__: [first] * len(prompts))
    with pytest.warns(UserWarning, match=r"leans to option \(A\): 12 of its 12"):
        result = evaluator("scrolls", **settings).run(tiny.model(), tiny.tokenizer())
    assert result.tables[-1].rows == [("predicted", 12, 0, 0, 0, 0), ("right", 3, 3, 3, 3, 0)]


@pytest.mark.filterwarnings("ignore:On quality")
def test_the_likeliest_option_is_chosen(quality):
    (settings, options), model, tokenizer = quality, tiny.model(), tiny.tokenizer()
    task = evaluator("scrolls", quality="likelihood", **settings)

    def logprob(prompt, option):
        ids, start = (
            torch.tensor(tokenizer(f"{prompt} {option}").input_ids),
            len(tokenizer(prompt).input_ids),
        )
        return (
            model(ids[None])
            .logits[0, start - 1 : -1]
            .log_softmax(-1)
            .gather(1, ids[start:, None])
            .mean()
        )

    want = [max(options, key=lambda x: logprob(e.prompt, x)) for e in task.examples["quality"]]
    assert [row["pred"] for row in task.run(model, tokenizer).samples] == want
    assert task.examples["quality"][0].prompt == f"he\n\n{tiny.prose(10)}\n\n{scrolls.ANSWER}"


def test_paired_terms_average_to_every_score(tmp_path, write_jsonl):
    for index, task in enumerate(scrolls.TASKS):
        guesses = ["a red ring", "red ring", "ring red x", "x"] + ["red"] * index
        write_jsonl(
            tmp_path / f"{task}.jsonl", [{"pred": x, "answers": ["red ring"]} for x in guesses]
        )
    result = evaluator("scrolls", predictions=tmp_path).run(None, None)
    pairs, scores = (
        scrolls.Scrolls.pairs(result.samples),
        result.metrics | result.details["averages"],
    )
    for name in (*scrolls.TASKS, "overall"):
        values, weights = torch.tensor(list(pairs[name].values())).T
        assert (values @ weights / weights.sum()).item() == pytest.approx(scores[name], 1e-5)
