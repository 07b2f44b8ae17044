import shlex
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch import Callback

import runs
import tam
import tiny
from tam.hosts.architectures import attention_of, blocks_of
from tam.hosts.replace import conversions
from tam.training import cli, losses
from tam.training.schedule import Optimizer, lay_out
from tam.training.summary import control_flags


class Kill(Callback):
    """Ends the process as a cluster would, in the middle of a step."""

    def __init__(self, step: int):
        self.step = step

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == self.step:
            signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("name", tiny.HOSTS)
def test_only_projections_and_fusion_are_trained_and_saved(tmp_path, hosts, text, name):
    module = runs.fit(runs.config(tmp_path, hosts(name), text), "--model.layers", "1").model
    before, after = tiny.model(name).state_dict(), module.model.state_dict()
    changed = {
        key for key in after if key not in before or not torch.equal(before[key], after[key])
    }
    assert changed == {key.removeprefix("model.") for key in runs.weights(tmp_path)}
    assert any("fusion" in key for key in changed)
    assert all(".1." in key and "att" in key and "norm" not in key for key in changed)


def test_checkpoints_give_the_same_logits_in_a_new_process(tmp_path, hosts, text):
    wanted = {}
    for name in tiny.HOSTS:
        model = runs.fit(runs.config(tmp_path / name, hosts(name), text)).model.model.eval()
        wanted[name] = model(torch.arange(40)[None]).logits.detach()
    program = (
        f"import tam, torch; torch.save({{n: tam.load(f'{tmp_path}/{{n}}/last.ckpt')[0]"
        f"(torch.arange(40)[None]).logits for n in {list(wanted)}}}, '{tmp_path}/logits.pt')"
    )
    runs.check(runs.python("-c", program))
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), wanted)


def test_transfer_undoes_the_swap_and_stops_at_the_last_converted_layer(tmp_path, host, text):
    settings = {"layers": [0], "transfer_steps": 60, "transfer_lr": 2e-2, "lm_steps": 0}
    module = runs.fit(runs.config(tmp_path, host, text, settings)).model
    errors = runs.scalars(tmp_path, "transfer_error/layer_0")
    assert errors[60] < errors[1] / 2
    blocks_of(module.model)[1].register_forward_pre_hook(lambda *_: pytest.fail("ran too far"))
    module.transfer_errors(tiny.tokens(1, 8))


def test_each_layer_imitates_on_the_original_hidden_states(tmp_path, host, text):
    module, ids = runs.fit(runs.config(tmp_path, host, text)).model, tiny.tokens(2, 20)
    before = module.transfer_errors(ids)
    attention_of(module.model, 0).dense.weight.data.zero_()
    after = module.transfer_errors(ids)
    assert after[0] != before[0]
    assert after[1] == before[1]
    with module.untouched():
        assert torch.equal(module.model.eval()(ids).logits, tiny.model("gpt_neox")(ids).logits)


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    tmp_path, hosts, text, stop, accumulate
):
    options = {"accumulate_grad_batches": accumulate, "val_check_interval": 2}
    whole, broken = (
        runs.config(tmp_path / n, hosts("gpt2"), text, **options) for n in "ab"
    )  # dropout
    runs.fit(whole)
    runs.fit(broken, "--trainer.max_steps", stop)
    runs.fit(broken, "--ckpt_path", "last", "--seed_everything", 5)
    torch.testing.assert_close(
        runs.weights(tmp_path / "b"), runs.weights(tmp_path / "a"), atol=0, rtol=0
    )
    assert not (tmp_path / "b/earlier").exists()


def test_a_run_killed_before_and_after_the_change_of_phase_resumes_exactly(tmp_path, hosts, text):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 4}
    whole, broken = (runs.config(tmp_path / n, hosts("gpt2"), text, **options) for n in "ab")
    runs.fit(whole)
    program = (
        "import sys; sys.path += ['tests', 'tests/tam']; from tam.training.cli import main; main()"
    )
    for step, resume in ((2, []), (5, ["--ckpt_path", "last"])):
        flags = ["--trainer.callbacks+=test_training.Kill", f"--trainer.callbacks.step={step}"]
        flags += ["--checkpoint.every_n_steps=2", *resume]
        killed = runs.python("-c", program, "fit", "--config", broken, *flags)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    runs.fit(broken, "--ckpt_path", "last")
    torch.testing.assert_close(
        runs.weights(tmp_path / "b"), runs.weights(tmp_path / "a"), atol=0, rtol=0
    )


def test_accumulation_and_checkpointing_equal_one_large_batch(tmp_path, host, text):
    runs.fit(runs.config(tmp_path / "a", host, text))
    small = runs.config(
        tmp_path / "b", host, text, {"gradient_checkpointing": True}, {"batch_size": 2}
    )
    runs.fit(small, "--trainer.accumulate_grad_batches", 2)
    for tag in ("train/transfer_loss", "train/lm_loss", "train/grad_norm"):
        assert runs.scalars(tmp_path / "b", tag) == pytest.approx(
            runs.scalars(tmp_path / "a", tag), 1e-3
        )


def test_dropout_is_on_for_the_language_model_loss_only(tmp_path, hosts, text):
    module = runs.fit(runs.config(tmp_path, hosts("gpt2"), text)).model
    batch = {"tokens": tiny.tokens(2, 20)}
    assert module.transfer_errors(batch["tokens"]) == module.transfer_errors(batch["tokens"])
    assert module.training_step(batch)["loss"] != module.training_step(batch)["loss"]


@pytest.mark.parametrize("name", ["phi", "olmo2"])
def test_mixed_precision_trains_float32_weights_in_a_half_host(tmp_path, hosts, text, name):
    model = runs.fit(runs.config(tmp_path, hosts(name), text, precision="bf16-mixed")).model.model
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert {weight.dtype for weight in runs.weights(tmp_path).values()} == {torch.float32}


def test_layers_of_one_run_can_differ(tmp_path, host, text):
    runs.fit(
        runs.config(
            tmp_path, host, text, {"per_layer": {1: {"depth": 4, "lambda_distance": "1e-4"}}}
        )
    )
    layers = conversions(tam.load(tmp_path / "last.ckpt")[0])
    assert [(c.depth, c.lambda_distance, c.period) for c in layers.values()] == [
        (2, 0.1, 12),
        (4, 1e-4, 12),
    ]


def test_tensorboard_shows_the_run(checkpoint):
    folder = Path(checkpoint).parent
    tags = runs.events(folder).Tags()
    assert set(tags["scalars"]) >= {
        "train/transfer_loss", "train/lm_loss", "train/perplexity", "train/learning_rate",
        "train/grad_norm", "train/tokens_per_second", "val/loss", "val/perplexity",
        "transfer_error/layer_0", "transfer_error/layer_1", "stages/untouched_perplexity",
    }  # fmt: skip
    assert tags["images"] == ["attention/layer_0", "attention/layer_1"]
    assert "settings/text_summary" in tags["tensors"]
    assert all(0 < x < 1 for x in runs.scalars(folder, "cross_platter_share/layer_0").values())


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
        "last.ckpt",
    ):
        assert words in printed


def test_with_no_config_the_quickstart_runs_from_any_folder(tmp_path, host, monkeypatch):
    assert cli.QUICKSTART.read_text() == (runs.ROOT / "configs/quickstart.yaml").read_text()
    monkeypatch.chdir(tmp_path)
    flags = ["--model.host", host, "--trainer.max_steps=1", "--data.validation_windows=1"]
    cli.main(["fit", *flags, "--trainer.accelerator=cpu"])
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
    assert len(plain) == lm_steps
    assert plain == treated[3:]


def test_stages_measured_on_other_text_are_dropped(tmp_path, host, text, capsys):
    config = runs.config(tmp_path, host, text)
    runs.fit(config, "--trainer.max_steps", 4)
    capsys.readouterr()
    resumed = runs.fit(config, "--ckpt_path=last", "--data.validation_windows=1")
    printed, windows = capsys.readouterr().out, torch.tensor(resumed.datamodule.held_out).long()
    untouched = tiny.model("gpt_neox")(windows, labels=windows).loss.exp().item()
    assert float(printed.split("untouched")[1].split()[0]) == pytest.approx(untouched, 1e-4)
    assert "after transfer" not in printed


def test_a_new_run_sets_the_earlier_checkpoint_aside(tmp_path, host, text):
    config = runs.config(tmp_path, host, text)
    runs.fit(config)
    first = (tmp_path / "last.ckpt").read_bytes()
    runs.fit(config, "--trainer.max_steps", 1)
    assert (tmp_path / "earlier/1/last.ckpt").read_bytes() == first
    assert (tmp_path / "last.ckpt").read_bytes() != first


def test_the_command_line_wins_over_the_checkpoint(tmp_path, host, text):
    config = runs.config(tmp_path, host, text)
    runs.fit(config, "--trainer.max_steps", 3)
    before = {name: weight.clone() for name, weight in runs.weights(tmp_path).items()}
    assert (
        runs.fit(
            config, "--ckpt_path", tmp_path / "last.ckpt", "--model.lm_lr", 0
        ).trainer.global_step
        == 6
    )
    torch.testing.assert_close(runs.weights(tmp_path), before, atol=0, rtol=0)


def test_a_non_finite_loss_stops_the_run_and_saves_nothing(
    tmp_path, host, text, refusal, monkeypatch
):
    config = runs.config(tmp_path, host, text)
    runs.fit(config, "--trainer.max_steps", 3)
    saved = (tmp_path / "last.ckpt").read_bytes()
    monkeypatch.setattr(losses.F, "cross_entropy", lambda x, *_, **__: x.sum(-1) * torch.nan)
    message = refusal(
        cli.main, "fit", "-c", config, "--ckpt_path=last", "--checkpoint.every_n_steps=1"
    )
    assert "loss is nan at step 4" in message
    assert (tmp_path / "last.ckpt").read_bytes() == saved


@pytest.mark.parametrize("ending", ["full disk", "kill"])
def test_a_failed_save_leaves_the_previous_checkpoint(tmp_path, host, text, ending):
    config = runs.config(tmp_path, host, text)
    runs.fit(config, "--trainer.max_steps", 2)
    saved = (tmp_path / "last.ckpt").read_bytes()
    # No file may grow past half a checkpoint: a write then fails, or by default kills the process.
    program = (
        "import resource, signal; from tam.training.cli import main;"
        f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if ending == 'kill' else 'SIG_IGN'});"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({len(saved) // 2},) * 2);"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); main()"
    )
    failed = runs.python(
        "-B", "-c", program, "fit", "-c", config, "--ckpt_path=last", "--trainer.logger=false"
    )
    if ending == "kill":
        assert failed.returncode == -signal.SIGXFSZ
        assert list(tmp_path.glob(".last.ckpt.*.tmp"))
    else:
        assert "previous checkpoint is intact" in failed.stderr
    assert (tmp_path / "last.ckpt").read_bytes() == saved
    assert runs.fit(config, "--ckpt_path=last").trainer.global_step == 6
    assert not list(tmp_path.glob(".*.tmp"))


def test_a_model_from_scratch_learns_the_period_and_reloads(tmp_path):
    flags = [
        "--trainer.default_root_dir",
        tmp_path,
        "--trainer.accelerator=cpu",
        "--model.steps=120",
    ]
    module = runs.fit(runs.ROOT / "configs/periodic.yaml", *flags, "--data.seq_len=48").model
    result = runs.evaluate(
        "synthetic", tmp_path, "--model", tmp_path / "last.ckpt", "--length=200", "--limit=8"
    )
    assert result["metrics"]["perplexity"] < 10  # guessing gives 32
    model, tokenizer = tam.load(tmp_path / "last.ckpt")
    ids = tokenizer("3 1 4 1 5", return_tensors="pt").input_ids
    torch.testing.assert_close(model(ids).logits, module.model.eval()(ids).logits)
    cached, uncached = (
        model.generate(ids, max_new_tokens=20, use_cache=use) for use in (True, False)
    )
    assert torch.equal(cached, uncached)


def test_the_chunked_loss_is_cross_entropy_without_all_the_logits(monkeypatch):
    monkeypatch.setattr(losses, "TOKENS_PER_CHUNK", 16)
    head, hidden = torch.nn.Linear(8, 500), torch.randn(2, 50, 8, requires_grad=True)
    targets, sizes = torch.randint(500, (2, 50)), []
    want = F.cross_entropy(head(hidden).mT, targets, reduction="none")
    head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel() // 8) or x, lambda x: x
    ):
        got = losses.chunked_cross_entropy(head, hidden, targets)
    inputs = [hidden, *head.parameters()]
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.sum(), inputs)] for x in (got, want)))
    assert max(sizes) == 16


def test_each_phase_warms_up_and_decays():
    transfer, lm = lay_out(
        [("transfer", 100, 1.0), ("none", 0, 9.0), ("lm", 20, 0.1)], max_steps=150
    )
    assert (lm.start, lm.stop) == (100, 150)
    for phase in (transfer, lm):
        rates = [
            phase.learning_rate(s, Optimizer()) / phase.peak_lr
            for s in range(phase.start, phase.stop)
        ]
        top = rates.index(1.0)
        assert rates[0] <= 0.2
        assert rates[top:] == sorted(rates[top:], reverse=True)
        assert rates[-1] == pytest.approx(0.05)


@pytest.mark.parametrize(
    "path",
    [p for p in sorted(runs.ROOT.glob("configs/*")) if "LayerReplacement" in p.read_text()],
    ids=lambda path: path.stem,
)
def test_shipped_configs_run_on_a_tiny_host(tmp_path, text, path):
    host = tiny.save(tmp_path / "host", "phi", num_hidden_layers=4)
    flags = [
        "--model.host",
        host,
        "--data.source",
        text,
        "--data.seq_len=16",
        "--data.validation_windows=2",
    ]
    flags += [
        "--model.transfer_steps=1",
        "--model.lm_steps=1",
        "--trainer.default_root_dir",
        tmp_path,
    ]
    if "devices" in yaml.safe_load(path.read_text())["trainer"]:  # test_distributed.py has these
        flags += ["--trainer.devices=1", "--trainer.strategy=auto"]
    assert runs.fit(path, *flags, "--trainer.accelerator=cpu").trainer.global_step == 2
