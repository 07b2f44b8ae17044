"""`train.py fit` as a user meets it: its configs, its logs and its closing lines."""

import shlex

import pytest
import torch

import runs
import tam
import tiny
from checks import every
from tam.hosts.conversions import conversions
from tam.training import cli
from tam.training.arguments import QUICKSTART
from tam.training.held_out import HeldOutRecord
from tam.training.summary import closing_lines, control_flags


def test_tensorboard_shows_the_run(tmp_path, host, text, attention_map, monkeypatch):
    monkeypatch.setattr("tam.training.monitor.attention_map", attention_map)
    runs.fit(runs.config(folder := tmp_path, host, text))
    tags = runs.events(folder).Tags()
    assert set(tags["scalars"]) >= {
        "train/transfer_loss", "train/lm_loss", "train/perplexity", "train/learning_rate",
        "train/grad_norm", "train/tokens_per_second", "val/loss", "val/perplexity",
        "transfer_error/layer_0", "transfer_error/layer_1", "stages/untouched_perplexity",
    }  # fmt: skip
    assert tags["images"] == ["attention/layer_0", "attention/layer_1"]
    assert "settings/text_summary" in tags["tensors"]
    assert every(0 < x < 1 for x in runs.scalars(folder, "cross_platter_share/layer_0").values())


def test_the_run_ends_with_its_stages_and_next_commands(tmp_path, host, text, capsys):
    finished = runs.fit(runs.config(tmp_path, host, text))
    printed = capsys.readouterr().out
    windows = torch.tensor(finished.datamodule.held_out).long()
    untouched = tiny.model("gpt_neox")(windows, labels=windows).loss.exp().item()
    assert float(printed.split("untouched")[1].split()[0]) == pytest.approx(untouched, 1e-4)
    for words in (
        "just after the swap",
        "after transfer",
        "after training",
        "tensorboard --logdir",
        f"check --model {tmp_path / 'last.ckpt'}",
    ):
        assert words in printed


def test_the_command_printed_for_a_model_from_scratch_runs(tmp_path, capsys):
    flags = ["--trainer.default_root_dir", tmp_path, "--trainer.accelerator=cpu", "--data.period=5"]
    runs.fit(str(runs.ROOT / "configs/periodic.yaml"), *flags, "--trainer.max_steps=2")
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    result = runs.evaluate("synthetic", tmp_path / "out", *words[words.index("synthetic") + 1 :])
    assert result["settings"]["period"] == 5


def test_with_no_config_the_quickstart_runs_from_any_folder(tmp_path, host, monkeypatch):
    assert QUICKSTART.read_text() == (runs.ROOT / "configs/quickstart.yaml").read_text()
    monkeypatch.chdir(tmp_path)
    flags = ["--model.host", host, "--trainer.max_steps=1", "--data.validation_windows=1"]
    cli.main(["fit", *flags, "--trainer.accelerator=cpu"])
    assert list(runs.scalars("checkpoints/quickstart", "weat/effect_size")) == [0, 1]
    assert conversions(tam.load("checkpoints/quickstart/last.ckpt")[0])[0].depth == 4


@pytest.mark.parametrize(("max_steps", "lm_steps"), [(-1, 3), (5, 2), (8, 5)])
def test_the_printed_flags_train_an_equal_control(tmp_path, host, text, max_steps, lm_steps):
    torus = {"depth": 2, "window_size": 5, "fusion_rank": 2}
    settings = {"torus": torus, "per_layer": {0: {"depth": 4}}}
    config = runs.config(tmp_path / "run", host, text, settings, max_steps=max_steps)
    control = runs.fit(config, *shlex.split(control_flags(runs.fit(config).trainer)))
    assert control.model.is_control
    treated, plain = (
        list(runs.scalars(tmp_path / name, "train/learning_rate").values())
        for name in ("run", "run_control")
    )
    assert len(plain) == len(treated) == 3 + lm_steps
    assert plain == [0, 0, 0, *treated[3:]]


def test_stages_measured_on_other_text_are_dropped(tmp_path, host, text, capsys):
    config = runs.config(tmp_path, host, text)
    runs.fit(config, "--trainer.max_steps", 4)
    capsys.readouterr()
    resumed = runs.fit(config, "--ckpt_path=last", "--data.validation_windows=1")
    printed, windows = capsys.readouterr().out, torch.tensor(resumed.datamodule.held_out).long()
    untouched = tiny.model("gpt_neox")(windows, labels=windows).loss.exp().item()
    assert float(printed.split("untouched")[1].split()[0]) == pytest.approx(untouched, 1e-4)
    assert "after transfer" not in printed


@pytest.mark.parametrize(("untouched", "is_said"), [(0.93, True), (1.05, False)])
def test_a_run_that_ends_behind_the_untouched_model_says_so(
    tmp_path, host, text, untouched, is_said
):
    trainer = runs.fit(runs.config(tmp_path, host, text)).trainer
    stages = HeldOutRecord.of(trainer).stages
    stages["untouched"] = {"perplexity": untouched * stages["lm"]["perplexity"]}
    line = "It ends 7.5% worse in held-out perplexity than the untouched model."
    assert [x for x in closing_lines(trainer) if "worse" in x] == [line] * is_said
