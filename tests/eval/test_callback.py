import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import runs
import tiny
from eval import cli as eval_cli
from eval import evaluator
from eval.base import SPREADS
from eval.core.registry import TASKS
from runs import callback
from tam.training import cli


@pytest.fixture
def callbacks(settings_by_task):
    every = {"mmlu": 2} | dict.fromkeys(("qa", "cma", "atlas", "eap", "weat"), 3)
    return [callback(task, every.get(task), **own) for task, own in settings_by_task.items()]


def test_every_task_is_among_the_callbacks_tested(callbacks):
    assert sorted(entry["init_args"]["task"] for entry in callbacks) == sorted(TASKS)


def test_training_is_the_same_with_and_without_callbacks(tmp_path, hosts, text, callbacks):
    host, options = hosts("gpt2"), {"accumulate_grad_batches": 2}  # GPT-2 has dropout
    runs.fit(runs.config(tmp_path / "a", host, text, **options))
    runs.fit(runs.config(tmp_path / "b", host, text, callbacks=callbacks, **options))
    torch.testing.assert_close(
        runs.weights(tmp_path / "b"), runs.weights(tmp_path / "a"), atol=0, rtol=0
    )

    assert list(runs.scalars(tmp_path / "b", "mmlu/accuracy")) == [0, 2, 4, 6]
    tags = runs.events(tmp_path / "b").Tags()["scalars"]
    assert {tag for tag in tags if "weat" in tag and "untouched" not in tag} == {
        "weat/effect_size", "~weat_intervals/effect_size_low", "~weat_intervals/effect_size_high",
        "weat_change/effect_size", "~weat_change_intervals/effect_size_low",
        "~weat_change_intervals/effect_size_high", "~weat_details/p_value",
        "Changes/weat/effect_size",
    }  # fmt: skip
    assert max(sum(tag.startswith(f"{task}/") for tag in tags) for task in TASKS) <= 4
    assert "cma/cma_heatmap" in runs.events(tmp_path / "b").Tags()["images"]
    flags = ["--data", text, "--limit", 2, "--device=cpu"]
    for tag, model in (("perplexity_untouched", host), ("perplexity", tmp_path / "b/last.ckpt")):
        want = runs.evaluate("perplexity", tmp_path, "--model", model, *flags)["metrics"]["loss"]
        assert runs.scalars(tmp_path / "b", f"{tag}/loss")[6] == pytest.approx(want, 1e-6)


@pytest.mark.parametrize(
    ("task", "metric"),
    [("sfc", "bias_reduction"), ("longbench", "lcc"), ("scrolls", "narrative_qa")],
)
def test_a_callback_logs_what_the_command_gives_on_the_last_checkpoint(
    tmp_path, host, text, checkpoint, settings_by_task, task, metric
):
    settings, run = settings_by_task[task], tmp_path / "run"
    runs.fit(runs.config(run, host, text, callbacks=[callback(task, 3, **settings)]))
    plain = runs.weights(Path(checkpoint).parent)
    torch.testing.assert_close(runs.weights(run), plain, atol=0, rtol=0)

    flags = [f"--{name}={value}" for name, value in settings.items()]
    result = runs.evaluate(task, tmp_path, "--model", run / "last.ckpt", "--device=cpu", *flags)
    assert result["metrics"][metric] != 0
    assert list(runs.scalars(run, f"{task}/{metric}")) == [0, 3, 6]
    tags = [tag for tag in runs.events(run).Tags()["scalars"] if re.match(f"~?{task}(_d.*)?/", tag)]
    logged = {tag.partition("/")[2]: runs.scalars(run, tag)[6] for tag in tags}
    want = {name: x for name, x in result["metrics"].items() if not name.endswith(SPREADS)}
    assert logged == pytest.approx(want, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("command", ["validate", "test"])
def test_callbacks_run_on_a_checkpoint_even_in_inference_mode(
    tmp_path, host, text, checkpoint, callbacks, command
):
    (texts := tmp_path / "texts").mkdir()
    for seed, split in enumerate(("train", "test")):
        (texts / f"{split}.txt").write_text(tiny.prose(600, seed))
    config = runs.config(tmp_path, host, str(texts), callbacks=callbacks[-4:], inference_mode=True)
    logged = cli.build(
        [command, "--config", config, "--ckpt_path", checkpoint]
    ).trainer.callback_metrics
    want = runs.evaluate("weat", tmp_path, "--model", checkpoint, "--limit", 2, "--device=cpu")[
        "metrics"
    ]
    assert logged["weat/effect_size"].item() == pytest.approx(want["effect_size"], 1e-5)
    assert {"cma/te", "atlas/ebs", "eap/faithfulness"} <= logged.keys()


def test_an_evaluator_leaves_mode_rng_and_gradients_alone():
    model = tiny.converted("gpt2").train()
    model.transformer.h[0].eval()
    modes, rng = [m.training for m in model.modules()], torch.get_rng_state()
    evaluator("eap", limit=1, steps=1, neutral=["xxxx", "xx"]).run(model, tiny.tokenizer())
    assert [m.training for m in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), rng)
    assert {parameter.grad for parameter in model.parameters()} == {None}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (callback("mlu"), ", ".join(TASKS)),
        (callback("mmlu", shots=1), "'shots'"),
        (callback("mmlu", data="none"), "none does not"),
    ],
)
def test_a_wrong_callback_stops_the_run_at_once(tmp_path, host, text, refusal, bad, words):
    assert words in refusal(
        cli.main, "fit", "--config", runs.config(tmp_path, host, text, callbacks=[bad])
    )


def test_a_missing_chat_template_is_found_before_the_weights(tmp_path, host, text, mmlu, refusal):
    with mock.patch("tam.models.loading.AutoModelForCausalLM", None):
        wrong = [callback("mmlu", data=str(mmlu), chat_template=True)]
        config = runs.config(tmp_path, host, text, callbacks=wrong)
        assert "no chat template" in refusal(cli.main, "fit", "--config", config)
        flags = ["--model", host, "--data", mmlu, "--chat_template"]
        assert "no chat template" in refusal(eval_cli.main, "mmlu", *flags)


def test_a_callback_that_fails_late_does_not_cost_the_training(tmp_path, host, text, refusal):
    late = callback("recall", probes=["multikey"], lengths=[64], questions=9, data=text)
    late["init_args"]["before_training"] = False
    config = runs.config(tmp_path, host, text, callbacks=[late])
    assert "leave no text" in refusal(cli.main, "fit", "--config", config)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 6
