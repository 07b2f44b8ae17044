"""A run's files are those of its last complete state, and each trainer flag works or is refused."""

import os
import random
import signal
from pathlib import Path

import pytest
import torch

import runs
import tam
import tiny
from eval import cli as eval_cli
from tam.hosts.conversions import tori
from tam.training import ContextExtension, cli


def reaches(path):
    return torch.cat([x.calibration.reach for x in tori(tam.load(path)[0]).values()]).tolist()


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory, host, text):
    folder = tmp_path_factory.mktemp("calibrated")
    runs.fit(runs.extension_config(folder, host, text, limit_val_batches=0, logger=False))
    return folder


def test_a_stop_in_the_last_step_leaves_that_steps_calibration(
    tmp_path, host, text, calibrated, monkeypatch
):
    config = runs.extension_config(tmp_path, host, text, limit_val_batches=0, logger=False)
    stop = lambda self, _: self.global_step == 6 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    monkeypatch.setattr(ContextExtension, "on_before_backward", stop)
    with pytest.raises(SystemExit, match="143"):
        cli.main(["fit", "--config", config])
    want = torch.load(calibrated / "calibration.ckpt")["state_dict"]
    for _ in range(2):  # the second time, as if it had been killed between its two files
        torch.testing.assert_close(torch.load(tmp_path / "calibration.ckpt")["state_dict"], want)
        (tmp_path / "calibration.ckpt").unlink()
        runs.fit(config, "--ckpt_path=last")


def test_shut_heads_stay_shut_under_training_resume_and_export(tmp_path, text, calibrated):
    start = calibrated / "calibration.ckpt"
    torus = torch.load(start)["tam"]["layers"]["0"]
    settings = {"layers": "all", "torus": torus, "transfer_steps": 0, "lm_lr": 0.1}
    config = runs.config(
        tmp_path / "tuned", str(start), text, settings, {"seq_len": 100}, logger=False
    )
    runs.fit(config, "--trainer.max_steps=1")
    runs.fit(config, "--ckpt_path=last")
    eval_cli.main(
        ["export", "--model", str(tmp_path / "tuned/last.ckpt"), "--out", str(tmp_path / "e")]
    )
    config = runs.extension_config(
        tmp_path / "again", str(start), text, limit_val_batches=0, logger=False
    )
    runs.fit(config, "--model.far_share=1")
    assert sum(want := reaches(start)) == 2
    assert [reaches(tmp_path / x) for x in ("tuned/last.ckpt", "e", "again/last.ckpt")] == [
        want
    ] * 3

    runs.fit(config, "--model.far_share=0.125")
    fewer = reaches(tmp_path / "again/last.ckpt")
    assert (sum(fewer), want[fewer.index(1)]) == (1, 1)


@pytest.mark.parametrize("alphabet", ["0123456789 ", "环形注意力把词元放在圆环上" * 3 + "，。"])
def test_an_unusual_text_does_not_end_a_calibration(tmp_path, host, alphabet):
    (path := tmp_path / "a.txt").write_text("".join(random.Random(0).choices(alphabet, k=5000)))
    finished = runs.fit(
        runs.extension_config(tmp_path, host, str(path), logger=False), "--model.far_share=1"
    )
    assert finished.trainer.global_step == 4


def test_a_trial_leaves_a_finished_run_alone(tmp_path, host, text):
    runs.fit(config := runs.config(tmp_path, host, text))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert runs.fit(config, "--trainer.fast_dev_run=true").trainer.global_step == 1
    assert len(before) > 3
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    "flag",
    [
        "overfit_batches=2", "max_epochs=3", "min_epochs=1", "limit_train_batches=2",
        "check_val_every_n_epoch=1", "val_check_interval=0.5", "use_distributed_sampler=false",
        "reload_dataloaders_every_n_epochs=1", "limit_predict_batches=1", "model_registry=x",
        "plugins=lightning.pytorch.plugins.io.AsyncCheckpointIO", "precision=bf16-true",
    ],
)  # fmt: skip
def test_a_trainer_flag_that_cannot_work_is_refused_by_name(tmp_path, host, text, refusal, flag):
    message = refusal(cli.main, "fit", "-c", runs.config(tmp_path, host, text), f"--trainer.{flag}")
    assert f"trainer.{flag.partition('=')[0]}" in message


def test_flags_that_only_watch_change_no_weight(tmp_path, host, text, checkpoint):
    flags = {"num_sanity_val_steps": 1, "detect_anomaly": True, "profiler": "simple"}
    flags |= {"enable_model_summary": True, "limit_val_batches": 1, "min_steps": 2}
    runs.fit(runs.config(tmp_path, host, text, max_time="00:01:00:00", **flags))
    torch.testing.assert_close(runs.weights(tmp_path), runs.weights(Path(checkpoint).parent))


def test_a_run_that_is_out_of_time_saves_its_last_step(tmp_path, host, text):
    finished = runs.fit(runs.config(tmp_path, host, text, max_time="00:00:00:00", min_steps=2))
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == finished.trainer.global_step == 2


def test_the_validation_text_is_never_called_the_test(tmp_path, host, text, checkpoint, refusal):
    flags = ["--config", runs.config(tmp_path, host, text), "--ckpt_path", checkpoint]
    assert "has no test split" in refusal(cli.main, "test", *flags)


def test_held_out_text_that_is_also_trained_on_is_not_scored(tmp_path, host, refusal):
    known, new = tiny.prose(600, seed=1), tiny.prose(100, seed=2)
    (tmp_path / "train.txt").write_text(known)

    def config(held_out):
        (tmp_path / "valid.txt").write_text(held_out)
        data = {"validation_source": str(tmp_path / "valid.txt"), "validation_windows": 2}
        return runs.config(tmp_path / "run", host, str(tmp_path / "train.txt"), data=data)

    assert "in its training text too" in refusal(cli.main, "fit", "-c", config(known[:900]))
    scored = runs.fit(config(known[:300] + new), "--trainer.max_steps=1").datamodule.held_out
    assert [tiny.tokenizer().decode(window) in known for window in scored] == [False, False]
