"""Two CPU processes against one, at the same global batch and with odd numbers of examples."""

import json

import pytest
import torch

import runs
import tam

TAGS = (
    "train/transfer_loss", "train/lm_loss", "train/grad_norm", "val/loss", "mmlu/accuracy",
    "perplexity/loss", "~perplexity_details/tokens", "perplexity_untouched/loss",
    "eap/faithfulness",
)  # fmt: skip


@pytest.fixture(scope="module")
def config(host, text, mmlu):
    tasks = {
        "mmlu": {"data": str(mmlu), "num_fewshot": 1, "batch_size": 2},
        "perplexity": {"data": text, "limit": 5, "batch_size": 1},
        "eap": {
            "limit": 1,
            "steps": 1,
            "curve": [],
            "circuit": 0.5,
            "neutral": ["xx", "xxx", "xxxx"],
        },
    }
    callbacks = [
        {
            "class_path": "eval.EvaluatorCallback",
            "init_args": {"task": task, "settings": settings, "every_n_steps": 4},
        }
        for task, settings in tasks.items()
    ]
    return lambda folder: runs.config(folder, host, text, callbacks=callbacks, val_check_interval=2)


@pytest.fixture(scope="module")
def alone(config, tmp_path_factory):
    runs.fit(config(folder := tmp_path_factory.mktemp("alone")))
    return folder


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_processes_match_one_also_when_resumed(config, alone, tmp_path, strategy):
    flags = [
        "--trainer.devices=2",
        f"--trainer.strategy={strategy}",
        "--data.batch_size=2",
    ]
    for more in ("--trainer.max_steps=4", "--ckpt_path=last"):
        runs.check(
            runs.forked("train.py", "fit", "--config", config(tmp_path), *flags, more, ranks=2)
        )
        if "max_steps" in more:  # this strategy's checkpoint also resumes in one process
            runs.fit(
                config(tmp_path / "one"),
                "--ckpt_path",
                tmp_path / "last.ckpt",
                "--trainer.callbacks=[]",
            )
    for tag in TAGS:
        found = {}
        for version in (0, 1):
            if tag in runs.events(tmp_path, version).Tags()["scalars"]:
                found |= runs.scalars(tmp_path, tag, version)
        assert found == pytest.approx(
            runs.scalars(alone, tag), rel=2e-3 if "eap" in tag else 1e-4
        ), tag
    rows = runs.samples("mmlu", tmp_path / "tensorboard/version_1/evaluations/step_6")
    assert len({row["id"] for row in rows}) == len(rows) == 13
    ids = torch.arange(40)[None]
    for folder in (tmp_path, tmp_path / "one"):
        got, want = (tam.load(f / "last.ckpt")[0](ids).logits for f in (folder, alone))
        torch.testing.assert_close(got, want, atol=2e-3, rtol=0)


def fit_on_one_process_and_on_two(folder, host, text, model, strategy):
    one, two = (runs.config(folder / name, host, text, model) for name in ("one", "two"))
    runs.fit(one)
    flags = ["--trainer.devices=2", f"--trainer.strategy={strategy}", "--data.batch_size=2"]
    runs.check(runs.forked("train.py", "fit", "--config", two, *flags, ranks=2))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_gates_and_lora_on_two_processes_give_the_losses_of_one(tmp_path, host, text, strategy):
    torus = {"depth": 2, "period": 12, "gate": True}
    model = {"torus": torus, "lora": {"rank": 2}, "gate_penalty": 1e-3, "lm_steps": 4}
    fit_on_one_process_and_on_two(tmp_path, host, text, model, strategy)
    for tag in ("train/lm_loss", "train/grad_norm", "val/loss", "gates/mean_size"):
        got, want = (runs.scalars(tmp_path / name, tag) for name in ("two", "one"))
        assert got == pytest.approx(want, rel=1e-3), tag
    assert min(want.values()) > 0


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    "model",
    [
        {"distillation": 1},
        {"distillation": 0.5, "lora": {"rank": 2}, "gradient_checkpointing": True},
        {"distillation": 1, "control": True},
    ],
    ids=["alone", "mixed with lora", "control"],
)
def test_distillation_on_two_processes_gives_the_losses_of_one(
    tmp_path, host, text, strategy, model
):
    fit_on_one_process_and_on_two(tmp_path, host, text, model, strategy)
    for tag in ("train/loss", "train/grad_norm", "val/loss", "val/divergence"):
        got, want = (runs.scalars(tmp_path / name, tag) for name in ("two", "one"))
        assert got == pytest.approx(want, rel=1e-3, abs=1e-6), tag


def test_a_calibration_resumes_exactly_on_two_processes(tmp_path, host, text):
    def fit(name, *flags):
        config = runs.extension_config(tmp_path / name, host, text, devices=2, strategy="ddp")
        runs.check(runs.forked("train.py", "fit", "--config", config, *flags, ranks=2))
        return runs.weights(tmp_path / name)

    fit("broken", "--trainer.max_steps=5")
    torch.testing.assert_close(fit("broken", "--ckpt_path=last"), fit("whole"), atol=0, rtol=0)


def test_torchrun_shares_out_an_evaluation(tmp_path, checkpoint, text):
    flags = ["--model", checkpoint, "--data", text, "--limit=7", "--batch_size=1", "--device=cpu"]
    want = runs.evaluate("perplexity", tmp_path / "one", *flags)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    runs.check(runs.python(*launcher, "evaluate.py", "perplexity", *flags, "--out", tmp_path))
    got = json.loads((tmp_path / "perplexity.json").read_text())
    assert (got["n"], got["environment"]["processes"]) == (7, 2)
    assert got["metrics"] == pytest.approx(want["metrics"])
