"""LongBench and SCROLLS, run on a model."""

import pytest

import runs
import tiny
from eval import cli, evaluator
from eval.scoring import generation
from eval.tasks.longcontext import longbench, scrolls, suite


@pytest.fixture
def prompts(monkeypatch):
    """What the suites send to the model, as (text, tokens, stop tokens)."""
    seen = []

    def spy(model, batch, new_tokens, stop, **options):
        seen.extend((tiny.tokenizer().decode(prompt), len(prompt), stop) for prompt in batch)
        return generation.generate(model, batch, new_tokens, stop, **options)

    monkeypatch.setattr(suite, "generate", spy)
    return seen


def test_all_21_tasks_run_on_real_records(real_data, tmp_path):
    model = tiny.save(tmp_path / "model", max_position_embeddings=4096, num_hidden_layers=1)
    flags = [
        "--model",
        model,
        "--data",
        real_data / "longbench",
        "--limit",
        1,
        "--max_new_tokens",
        2,
    ]
    with pytest.warns(UserWarning, match="prompts were cut"):
        scores = runs.evaluate("longbench", tmp_path, *flags)["metrics"]
    assert scores.keys() >= {*longbench.TASKS, "overall_en", "overall_zh"}


def test_an_overlong_prompt_keeps_its_halves_unless_the_model_is_on_the_ring(
    bench, host, tmp_path, prompts
):
    flags = ["--model", host, "--data", bench, "--tasks", "qasper"]
    with pytest.warns(UserWarning, match="2 prompts were cut to fit 128"):
        cut = runs.evaluate("longbench", tmp_path / "a", *flags)
    whole = runs.evaluate("longbench", tmp_path / "b", *flags, *runs.ON_THE_RING)
    whole_ids = (tiny.tokenizer()(text).input_ids for text, _, _ in prompts[3:5])
    assert {(text, tokens) for text, tokens, _ in prompts[:2]} == {
        (tiny.tokenizer().decode(ids[:61] + ids[-61:]), 128 - 6) for ids in whole_ids
    }
    assert [r["details"]["tasks"]["qasper"]["prompts_cut"] for r in (cut, whole)] == [2, 0]
    assert "overall_en" not in whole["metrics"]
    again = runs.evaluate(
        "longbench", tmp_path / "c", "--predictions", tmp_path / "b/longbench_predictions"
    )
    assert again["metrics"] == {"qasper": whole["metrics"]["qasper"]}


def test_only_some_tasks_use_the_chat_template_and_samsum_stops_at_a_newline(bench, prompts):
    tokenizer = tiny.chat_tokenizer()
    evaluator("longbench", data=bench, limit=1).run(tiny.model(), tokenizer)
    newline = tokenizer("\n").input_ids[0]
    assert [("<user>" in text, newline in stop) for text, _, stop in prompts] == [
        (True, False),
        (False, False),
        (False, True),
    ]


def test_all_7_scrolls_tasks_run_and_keep_their_query(scroll, host, tmp_path, prompts):
    flags = ["--model", host, "--data", scroll, "--limit", 2, "--max_new_tokens", 3]
    with pytest.warns(UserWarning, match="14 prompts were cut"):
        result = runs.evaluate("scrolls", tmp_path, *flags)
    assert result["metrics"].keys() >= {*scrolls.TASKS, "overall"}
    assert runs.samples("scrolls", tmp_path)[0]["answers"] == ["ring 0", "ring 3"]
    assert sum(text.startswith("she said\n\n") for text, _, _ in prompts) == 10
    assert sum("(D) the ring" in text for text, _, _ in prompts) == 2


@pytest.mark.parametrize("change", ["nothing", "answer length", "chat template"])
def test_predictions_are_reused_only_if_made_the_same_way(bench, tmp_path, change):
    model = tiny.save(tmp_path / "model", max_position_embeddings=1024)
    flags = ["--model", model, "--data", bench, "--tasks", "qasper", "--limit", 2]
    runs.evaluate("longbench", tmp_path, *flags)
    if change == "answer length":
        (bench / "dataset2maxlen.json").write_text('{"qasper": 3}')
    if change == "chat template":
        tiny.chat_tokenizer().save_pretrained(model)
    reused = runs.evaluate("longbench", tmp_path, *flags)["timing"]["examples_reused"]
    assert reused == (2 if change == "nothing" else 0)


def test_runs_pair_in_any_order_and_with_their_own_predictions(bench, host, tmp_path, refusal):
    flags, (a, b) = ["--model", host, "--data", bench, "--limit", 1], (tmp_path / x for x in "ab")
    runs.evaluate("longbench", a, *flags, "--tasks", "qasper,trec")
    runs.evaluate("longbench", b, *flags, "--tasks", "trec,qasper")
    assert runs.evaluate("compare", tmp_path, a, b)["tasks"]["longbench"]["paired"]
    for _ in range(2):  # scoring predictions must not move them aside
        runs.evaluate("longbench", b, "--predictions", b / "longbench_predictions")
    assert runs.evaluate("compare", tmp_path, a, b)["tasks"]["longbench"]["paired"]
    (bench / "trec.jsonl").write_text((bench / "trec.jsonl").read_text().replace("ring", "man"))
    runs.evaluate("longbench", b, *flags, "--tasks", "trec,qasper")
    assert "different questions" in refusal(cli.main, "compare", a, b, "--out", tmp_path)


def test_mistakes_are_named(bench, scroll, host, tmp_path, refusal, write_jsonl):
    def message(task, data, *flags):
        return refusal(
            cli.main, task, "--model", host, "--data", data, "--out", tmp_path / "out", *flags
        )

    assert "question would be cut off" in message("longbench", bench, "--max_length", 16)
    assert "question would be cut off" in message(
        "scrolls", scroll, "--tasks=quality", "--max_length", 110
    )
    assert "Did you mean qasper?" in message("longbench", bench, "--tasks", "qaspar")
    assert "no file for lcc" in message("longbench", bench, "--tasks", "lcc,trec")
    write_jsonl(
        bench / "qasper.jsonl", [{"context": "a", "input": "b", "answers": ["c"]}, {"input": "b"}]
    )
    assert "qasper.jsonl, line 2: no field 'context'" in message("longbench", bench)
    write_jsonl(
        scroll / "qasper/validation.jsonl", [{"id": "a", "input": "q\n\nt", "output": None}]
    )
    assert "withheld" in message("scrolls", scroll)


@pytest.mark.parametrize("kind", [longbench.LongBench, scrolls.Scrolls])
def test_a_task_s_own_score_is_better_when_higher(kind):
    assert {kind.metric(name).better for name in (*kind.names, *kind.headline)} == {"higher"}
    assert kind.metric("qasper_stderr").better is None
