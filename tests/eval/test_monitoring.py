"""A callback's scores reach Lightning's own callbacks and loggers, as its users expect."""

import csv
import signal
from unittest import mock

import pytest
import torch

import runs
from checks import every
from eval.callback import EvaluatorCallback
from tam.training import LayerReplacement, cli


def watching(task="weat", settings=None, **arguments):
    arguments |= {"task": task, "settings": settings or {"limit": 3}}
    return {"class_path": "eval.EvaluatorCallback", "init_args": arguments}


def lightnings(name, **arguments):
    return {"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": arguments}


@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 2}])
def test_the_best_checkpoint_is_that_of_the_best_score(tmp_path, host, text, when):
    tag = "weat/effect_size"
    keep = lightnings(
        "ModelCheckpoint", monitor=tag, mode="max", dirpath=str(tmp_path / "k"), **when
    )
    callbacks = [keep, watching(every_n_steps=2, before_training=False)]
    runs.fit(runs.config(tmp_path, host, text, callbacks=callbacks))
    scores, (kept,) = runs.scalars(tmp_path, tag), (tmp_path / "k").glob("*.ckpt")
    assert list(scores) == [2, 4, 6]
    assert torch.load(kept)["global_step"] == max(scores, key=scores.get)
    again = runs.evaluate("weat", tmp_path, "--model", kept, "--limit", 3)["metrics"]
    assert again["effect_size"] == pytest.approx(max(scores.values()), abs=1e-5)


def test_early_stopping_ends_the_run_and_its_step_is_saved(tmp_path, host, text):
    stop = lightnings("EarlyStopping", monitor="weat_change/effect_size", patience=1, min_delta=99)
    runs.fit(runs.config(tmp_path, host, text, callbacks=[stop, watching(every_n_steps=2)]))
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 4


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lightnings("EarlyStopping", monitor="weat/size"), "Try weat/effect_size"),
        (lightnings("EarlyStopping", monitor="mmlu/accuracy"), "mmlu/accuracy"),
        (
            lightnings(
                "ModelCheckpoint", monitor="weat/effect_size", train_time_interval="0:01:00"
            ),
            "train_time_interval",
        ),
    ],
)
def test_what_cannot_be_monitored_is_named(tmp_path, host, text, refusal, other, words):
    config = runs.config(tmp_path, host, text, callbacks=[other, watching()], val_check_interval=2)
    assert words in refusal(cli.main, "fit", "--config", config)


def test_points_span_the_run_with_intervals_in_every_logger(tmp_path, host, text):
    loggers = [
        {
            "class_path": f"lightning.pytorch.loggers.{kind}",
            "init_args": {"save_dir": str(tmp_path), "name": name},
        }
        for kind, name in (("TensorBoardLogger", "tensorboard"), ("CSVLogger", "csv"))
    ]
    runs.fit(runs.config(tmp_path, host, text, callbacks=[watching(points=4)], logger=loggers))
    scores = runs.scalars(tmp_path, "weat/effect_size")
    low, high = (
        runs.scalars(tmp_path, f"~weat_intervals/effect_size_{x}") for x in ("low", "high")
    )
    assert list(scores) == [0, 2, 4, 6]
    assert every(low[step] < high[step] for step in scores)
    beside = runs.scalars(tmp_path, "weat/effect_size", "0/untouched")
    change = runs.scalars(tmp_path, "weat_change/effect_size")
    assert change == pytest.approx({x: scores[x] - beside[x] for x in scores}, abs=1e-5)
    with (tmp_path / "csv/version_0/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["weat/effect_size"]]
    assert {int(x["step"]): float(x["weat/effect_size"]) for x in rows} == pytest.approx(scores)


def test_a_resumed_run_does_not_score_the_untouched_model_again(tmp_path, host, text):
    config = runs.config(tmp_path, host, text, callbacks=[watching(every_n_steps=2)])
    runs.fit(config, "--trainer.max_steps=4")
    run = EvaluatorCallback._run
    with mock.patch.object(EvaluatorCallback, "_run", autospec=True, side_effect=run) as spy:
        runs.fit(config, "--ckpt_path=last")
    assert [call.kwargs["untouched"] for call in spy.call_args_list] == [False]
    first, second = (runs.scalars(tmp_path, "weat_untouched/effect_size", x) for x in (0, 1))
    assert second == {6: first[0]}


def test_data_that_cannot_be_had_stops_the_run_before_the_weights(
    tmp_path, host, text, refusal, monkeypatch
):
    config = runs.config(tmp_path, host, text, callbacks=[watching("mmlu")])
    monkeypatch.setattr("tam.models.loading.AutoModelForCausalLM", None)
    monkeypatch.setattr("datasets.load_dataset", mock.Mock(side_effect=OSError("offline")))
    assert "set TAM_DATA to a folder" in refusal(cli.main, "fit", "--config", config)
    monkeypatch.setenv("TAM_DATA", str(tmp_path / "absent"))
    assert "which is no folder" in refusal(cli.main, "fit", "--config", config)


def kept(folder):
    """By the step that it holds, the name of each file of a `ModelCheckpoint`."""
    files = (x for x in folder.rglob("*.ckpt") if x.parent != folder)
    return sorted((torch.load(x)["global_step"], x.name) for x in files)


def test_every_checkpoint_is_named_for_its_step_and_kept(tmp_path, host, text):
    keep = lightnings("ModelCheckpoint", every_n_train_steps=2, save_top_k=-1)
    runs.fit(runs.config(tmp_path, host, text, callbacks=[keep], val_check_interval=2))
    assert kept(tmp_path) == [(step, f"epoch=0-step={step}.ckpt") for step in (2, 4, 6)]


@pytest.mark.parametrize("how", ["signal", "max_steps"])
def test_wherever_it_is_stopped_a_resumed_run_saves_and_stops_alike(tmp_path, host, text, how):
    def outcome(folder, stop=None):
        tag, settings = "perplexity/perplexity", {"data": text, "max_length": 24, "limit": 1}
        callbacks = [
            watching("perplexity", settings, every_n_steps=2, untouched=False),
            lightnings("ModelCheckpoint", monitor=tag, mode="max", save_top_k=2),
            lightnings("ModelCheckpoint", monitor="val/loss", every_n_train_steps=5, filename="v"),
            lightnings("EarlyStopping", monitor=tag, patience=3, min_delta=1e9),
        ]
        model = {"layers": [0], "transfer_steps": 0, "lm_steps": 9}
        config = runs.config(
            folder, host, text, model, {"validation_windows": 1}, callbacks=callbacks,
            val_check_interval=6, accumulate_grad_batches=2,
        )  # fmt: skip

        def signal_in_step(module, *_):
            if module.global_step + 1 == stop:
                signal.raise_signal(signal.SIGTERM)

        if stop and how == "max_steps":
            runs.fit(config, "--trainer.max_steps", stop)
        elif stop:
            signalling = mock.patch.object(LayerReplacement, "on_after_backward", signal_in_step)
            with signalling, pytest.raises(SystemExit, match=r"^143$"):
                cli.main(["fit", "--config", config])
        finished = runs.fit(config, *["--ckpt_path=last"] * bool(stop))
        return finished.trainer.global_step, kept(folder)

    whole = outcome(tmp_path / "whole")
    assert (whole[0], len(whole[1])) == (6, 3)
    for stop in range(1, 6):
        assert outcome(tmp_path / str(stop), stop) == whole, stop


def test_a_monitor_always_gets_to_look_or_is_refused(tmp_path, host, text, refusal):
    keep = lightnings("ModelCheckpoint", monitor="val/loss")
    runs.fit(config := runs.config(tmp_path, host, text, callbacks=[keep]))
    assert [step for step, _ in kept(tmp_path)] == [6]
    flags = ["fit", "--config", config, "--trainer.limit_val_batches=0"]
    assert "looks only after a validation" in refusal(cli.main, *flags)


def test_a_run_that_stops_while_it_chooses_heads_hands_over_its_share(tmp_path, hosts, text):
    score = watching(every_n_steps=1, before_training=False, untouched=False)
    callbacks = [score, lightnings("ModelCheckpoint", monitor="weat/effect_size")]
    config = runs.extension_config(tmp_path, hosts("phi"), text, callbacks=callbacks)
    runs.fit(config, "--trainer.max_steps=2")
    files = list(tmp_path.rglob("*.ckpt"))
    assert len(files) == 3
    for file in files:
        reaches = [x for name, x in torch.load(file)["state_dict"].items() if "reach" in name]
        assert sorted(torch.cat(reaches).tolist()) == [0] * 6 + [1] * 2
