"""Training never ends worse in silence."""

import pytest
import torch

import runs
import tam
from tam.training import LayerReplacement, cli


def held_out_loss(path, data):
    windows = torch.tensor(data.held_out).long()
    return tam.load(path)[0](windows, labels=windows).loss.item()


def test_the_default_rate_does_not_spoil_layers_that_the_swap_left_nearly_whole(
    tmp_path, host, text
):
    errors = {}
    for rate in (None, 2e-3):
        torus = {"depth": 1, "lambda_distance": 0.1}
        settings = {"torus": torus, "transfer_steps": 20, "transfer_lr": rate, "lm_steps": 0}
        runs.fit(runs.config(tmp_path / str(rate), host, text, settings))
        errors[rate] = list(runs.scalars(tmp_path / str(rate), "train/transfer_loss").values())
    assert max(errors[None]) < 2 * errors[None][0]
    assert max(errors[2e-3]) > 10 * errors[2e-3][0]


def test_each_layer_gets_the_rate_that_its_harm_calls_for(tmp_path, host, text):
    settings = {"torus": {"depth": 4}, "per_layer": {1: {"depth": 1}}}
    rates = runs.fit(runs.config(tmp_path, host, text, settings)).model.transfer_rates
    assert rates[0] == 2e-3
    assert 0 < rates[1] < 2e-5


def test_transfer_past_the_hosts_context_is_refused_before_training(tmp_path, host, text, refusal):
    config = runs.config(tmp_path, host, text, data={"seq_len": 129})
    assert "data.seq_len 129 is past the 128 tokens" in refusal(cli.main, "fit", "-c", config)
    assert not list(tmp_path.glob("*.ckpt"))
    assert runs.fit(config, "--model.transfer_steps", 0).trainer.global_step == 3


@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_that_ends_worse_says_so_and_names_its_best_checkpoint(
    tmp_path, host, text, capsys, resumed
):
    config = runs.config(tmp_path, host, text, {"transfer_steps": 0, "lm_lr": 3.0})
    if resumed:
        runs.fit(config, "--trainer.max_steps", 2)
    with pytest.raises(SystemExit) as stop:
        cli.main(["fit", "-c", config, *["--ckpt_path=last"] * resumed])
    assert stop.value.code == 3
    message = capsys.readouterr().err.splitlines()[-1]
    assert "made the model worse" in message
    assert f"Use {tmp_path / 'best.ckpt'}, from step 0" in message


def test_best_is_the_step_with_the_lowest_held_out_loss(tmp_path, host, text, monkeypatch):
    step = LayerReplacement.training_step

    def turns_uphill(module, batch):
        losses = step(module, batch)
        return losses | {"loss": losses["loss"] * (1 if module.global_step < 5 else -10)}

    monkeypatch.setattr(LayerReplacement, "training_step", turns_uphill)
    settings = {"transfer_steps": 0, "lm_steps": 12, "lm_lr": 0.01, "optimizer": {"warmup": 1.0}}
    data = runs.fit(runs.config(tmp_path, host, text, settings, val_check_interval=1)).datamodule
    losses = runs.scalars(tmp_path, "val/loss")
    best = min(losses, key=losses.get)
    assert 0 < best < 12
    assert torch.load(tmp_path / "best.ckpt")["global_step"] == best
    assert held_out_loss(tmp_path / "best.ckpt", data) == pytest.approx(losses[best], 1e-5)


def test_a_run_that_improves_ends_normally_and_its_best_resumes(tmp_path, host, text, capsys):
    config = runs.config(tmp_path / "a", host, text, val_check_interval=2)
    cli.main(["fit", "-c", config])
    assert "worse" not in capsys.readouterr().err
    config = runs.config(tmp_path / "b", host, text, val_check_interval=2)
    runs.fit(config, "--trainer.max_steps", 4)
    runs.fit(config, "--ckpt_path", tmp_path / "b/best.ckpt")
    torch.testing.assert_close(*(runs.weights(tmp_path / n) for n in "ab"), atol=0, rtol=0)


def test_a_best_of_other_held_out_text_is_set_aside(tmp_path, host, text):
    config = runs.config(tmp_path, host, text)
    runs.fit(config, "--trainer.max_steps", 4)
    earlier = (tmp_path / "best.ckpt").read_bytes()
    runs.fit(config, "--ckpt_path=last", "--data.validation_windows=1")
    assert (tmp_path / "earlier/1/best.ckpt").read_bytes() == earlier
    assert (tmp_path / "best.ckpt").read_bytes() != earlier


def test_a_calibration_that_ends_worse_says_so(tmp_path, host, text, capsys, monkeypatch):
    flags = ["--model.far_share=1", "--model.steps=2", "--model.drift_weight=0"]
    monkeypatch.setattr(  # it climbs the loss
        "tam.training.ContextExtension.backward", lambda _, loss, *__, **___: (-loss).backward()
    )
    config = runs.extension_config(tmp_path, host, text)
    with pytest.raises(SystemExit, match="3"):
        cli.main(["fit", "-c", config, *flags, "--model.lr=0.3"])
    assert "best.ckpt, from step 0" in capsys.readouterr().err
