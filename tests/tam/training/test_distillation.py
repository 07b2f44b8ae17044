"""Distillation from the untouched model, against a teacher that is loaded on its own."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import runs
import tam
import tiny
from checks import every
from eval.output.report.study import read_studies
from tam.training import cli, losses
from tam.training.held_out import HeldOutRecord

IDS = tiny.tokens(3, 25)
LORA = {"lora": {"rank": 2}, "lm_lr": 1e-2}
GATED = {"torus": {"depth": 2, "gate": True}}


def fit(folder, host, text, weight, model=None, *flags, **trainer):
    settings = {"distillation": weight, **(model or {})}
    return runs.fit(runs.config(folder, host, text, settings, **trainer), *flags)


def by_definition(model, teacher, tokens):
    """Return each token's loss and KL(teacher ‖ model), from whole logits."""
    ours, theirs = (x(tokens[:, :-1]).logits.log_softmax(-1) for x in (model, teacher))
    text = F.nll_loss(ours.transpose(1, 2), tokens[:, 1:], reduction="none")
    return text, (theirs.exp() * (theirs - ours)).sum(-1)


@pytest.mark.parametrize(
    ("name", "weight", "settings"),
    [
        ("gpt_neox", 1, {}),
        ("gemma2", 0.75, {}),  # it caps its logits
        ("llama", 1, LORA),
        ("phi", 0.5, LORA | GATED),
        ("phi", 0.5, {"control": True}),
        ("llama", 1, LORA | {"gradient_checkpointing": True}),
    ],
    ids=["alone", "mixed", "lora", "gates", "control", "recomputed"],
)
@pytest.mark.parametrize("replies", [False, True], ids=["text", "replies"])
def test_the_loss_and_its_gradient_are_those_of_the_definition(
    tmp_path, hosts, text, monkeypatch, name, weight, settings, replies
):
    module = fit(tmp_path, hosts(name), text, weight, settings, logger=False).model
    monkeypatch.setattr(losses, "TOKENS_PER_CHUNK", 16)
    learned = torch.arange(24) >= torch.tensor([[3], [20], [11]]) * replies
    found = module.training_step({"tokens": IDS} | ({"learned": learned} if replies else {}))
    by_token = by_definition(module.model, tiny.model(name).requires_grad_(False), IDS)
    loss, divergence = (((x * learned).sum(1) / learned.sum(1)).mean() for x in by_token)
    assert divergence > 1e-4
    torch.testing.assert_close(found["train/divergence"], divergence, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(found["train/lm_loss"], loss)
    trained = list(module.trained_parameters().values())
    mixed = weight * divergence + (1 - weight) * loss
    got, want = (torch.autograd.grad(x, trained) for x in (found["loss"], mixed))
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-3)


def test_the_teacher_has_no_dropout_and_is_the_model_that_the_run_started_from(
    tmp_path, hosts, text
):
    fit(tmp_path / "a", hosts("gpt2"), text, 0, LORA | {"layers": [0]})
    start = str(tmp_path / "a/last.ckpt")
    module = fit(tmp_path / "b", start, text, 1, {"layers": [1]}).model
    seen = []
    module.model.base_model.register_forward_hook(lambda *call: seen.append(call[-1][0]))
    module.training_step({"tokens": IDS})
    torch.testing.assert_close(seen[0], tam.load(start)[0].base_model(IDS[:, :-1])[0])


def test_no_weight_is_copied_and_logits_are_made_in_pieces(tmp_path, host, text, monkeypatch):
    def weights():
        gc.collect()
        found = (x for x in gc.get_objects() if type(x) is torch.nn.Parameter)
        return sum({x.data_ptr(): x.nbytes for x in found}.values())

    def bytes_in_a_step(weight):
        before, sizes, rows = weights(), [], []
        module = fit(tmp_path / str(weight), host, text, weight, logger=False).model
        module.model.base_model.register_forward_hook(lambda *_: sizes.append(weights() - before))
        head = module.model.get_output_embeddings()
        head.register_forward_hook(lambda *call: rows.append(call[-1].numel() // tiny.VOCAB))
        module.training_step({"tokens": IDS})["loss"].backward()
        assert max(rows) == 16
        return sizes, module

    monkeypatch.setattr(losses, "TOKENS_PER_CHUNK", 16)
    (plain, _), (distilled, _) = kept = bytes_in_a_step(0), bytes_in_a_step(1)
    assert distilled == 2 * plain  # the teacher's pass, and then the student's
    assert plain[0] >= sum(x.nbytes for x in kept[0][1].parameters()) > 0


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("settings", [{}, LORA], ids=["whole", "lora"])
def test_distillation_nears_the_teacher_and_the_record_says_how_near(
    tmp_path, host, text, capsys, settings, precision
):
    settings = {"transfer_steps": 0, "lm_steps": 12, "lm_lr": 3e-3} | settings
    finished = fit(tmp_path, host, text, 1, settings, precision=precision, val_check_interval=6)
    logged, record = runs.scalars(tmp_path, "val/divergence"), HeldOutRecord.of(finished.trainer)
    assert logged[12] < logged[6] < logged[0]
    assert record.objectives == pytest.approx(logged)  # which chooses best.ckpt
    assert record.stages["untouched"]["divergence"] == 0
    assert every(x.any() for x in runs.weights(tmp_path).values())
    windows = torch.tensor(finished.datamodule.held_out).long()
    model = tam.load(tmp_path / "last.ckpt")[0]
    want = by_definition(model, tiny.model("gpt_neox"), windows)[1].mean().item()
    assert logged[12] == pytest.approx(want, 1e-4 if precision == "32-true" else 0.05)
    printed = capsys.readouterr().out
    assert printed.split("after training")[1].split()[1] == f"{logged[12]:.4f}"
    assert "the control is the untouched model" in printed
    assert "--model.control" not in printed


@pytest.mark.parametrize("settings", [{}, LORA], ids=["whole", "lora"])
def test_the_control_of_distillation_alone_stays_the_untouched_model(
    tmp_path, host, text, settings
):
    settings = settings | {"control": True, "optimizer": {"weight_decay": 0.1}}
    assert fit(tmp_path, host, text, 1, settings).trainer.global_step == 6
    found = tam.load(tmp_path / "last.ckpt")[0](IDS).logits
    torch.testing.assert_close(found, tiny.model("gpt_neox")(IDS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, host, text, stop):
    whole = fit(tmp_path / "a", host, text, 0.5, LORA).trainer
    first = 0.5 if stop > 3 else 1  # it may change until the second phase has begun
    fit(tmp_path / "b", host, text, first, LORA, "--trainer.max_steps", stop)
    resumed = fit(tmp_path / "b", host, text, 0.5, LORA, "--ckpt_path=last").trainer
    torch.testing.assert_close(*(runs.weights(tmp_path / x) for x in "ab"), atol=0, rtol=0)
    for stage in ("untouched", "lm"):
        assert HeldOutRecord.of(resumed).stages[stage] == HeldOutRecord.of(whole).stages[stage]


def test_the_loss_cannot_change_once_its_phase_has_begun(tmp_path, host, text, refusal):
    fit(tmp_path, host, text, 0.5, None, "--trainer.max_steps=4")
    command = ["fit", "-c", tmp_path / "config.yaml", "--ckpt_path=last"]
    for weight in (0, 1):
        message = refusal(cli.main, *command, "--model.distillation", weight)
        assert "Add --model.distillation 0.5 to resume it" in message


def test_a_released_checkpoint_resumes_only_with_its_own_loss(tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/formats/4", tmp_path / "saved"))
    model = {"layers": [0], "distillation": 1}
    config = runs.config(Path("."), "host", "text.txt", model, {"seq_len": 16})
    assert "Add --model.distillation 0 " in refusal(
        cli.main, "fit", "-c", config, "--ckpt_path=last"
    )
    runs.fit(config, "--ckpt_path=last", "--model.distillation=0")
    assert "train/divergence" not in runs.events(".", 1).Tags()["scalars"]
    assert list(runs.scalars(".", "train/lm_loss", 1)) == [5, 6]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model.distillation 1.5", "between 0 and 1"),
        ("--model.distillation -0.1", "between 0 and 1"),
        ("--model.distillation .nan", "between 0 and 1"),
        ("--model.transfer_noise 25", "transfer_noise must lie between 0 and 1"),
        ("--model.torus.gate true", "nothing to teach"),
        ("--model.layers [] --model.lora.rank 2", "nothing to teach"),
        ("--model.transfer_steps 0 --data.seq_len 129", "set model.distillation to 0"),
    ],
)
def test_a_distillation_that_makes_no_sense_is_refused(
    tmp_path, hosts, text, refusal, flags, words
):
    config = runs.config(tmp_path, hosts("llama"), text, {"distillation": 1})
    assert words in refusal(cli.main, "fit", "-c", config, *flags.split())


@pytest.mark.parametrize("weight", [0, 1])
def test_a_control_with_another_loss_is_no_baseline(tmp_path, host, text, weight):
    experiments = {
        "untouched": {"train": False},
        "control": {"model.control": True, "model.distillation": 1},
        "torus": {"model.distillation": weight},
    }
    tasks = {"perplexity": {"data": text, "limit": 3}}
    grid = {"base": runs.config(tmp_path, host, text), "tasks": tasks, "experiments": experiments}
    (tmp_path / "grid.yaml").write_text(json.dumps(grid | {"load": {"device": "cpu"}}))
    runs.evaluate("experiments", tmp_path / "out", "--config", tmp_path / "grid.yaml")
    (study,) = read_studies(tmp_path / "out")
    assert study.baseline_of("torus", study.experiments) == ("control" if weight else "untouched")
