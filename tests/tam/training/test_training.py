"""What training computes and changes."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import runs
import tam
import tiny
from checks import every
from tam.hosts.architectures import attention_of, blocks_of
from tam.hosts.conversions import conversions
from tam.training import base, losses, transfer
from tam.training.schedule import Optimizer, lay_out


@pytest.mark.parametrize("name", tiny.HOSTS)
def test_only_projections_and_fusion_are_trained_and_saved(tmp_path, hosts, text, name):
    module = runs.fit(runs.config(tmp_path, hosts(name), text), "--model.layers", "1").model
    before, after = tiny.model(name).state_dict(), module.model.state_dict()
    changed = {
        key for key in after if key not in before or not torch.equal(before[key], after[key])
    }
    assert changed == {key.removeprefix("model.") for key in runs.weights(tmp_path)}
    assert any("fusion" in key for key in changed)
    assert every(".1." in key and "att" in key and "norm" not in key for key in changed)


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


@pytest.mark.parametrize(("own", "rate"), [(None, 1e-3), (0.1, 0.1)])
def test_an_attention_s_own_parameters_can_have_their_own_rate_in_transfer(
    tmp_path, host, text, own, rate
):
    model = {"attention": "tam.LinearWindow", "transfer_steps": 1, "lm_steps": 0}
    model |= {"transfer_lr": 1e-3, "own_transfer_lr": own}
    finished = runs.fit(runs.config(tmp_path, host, text, model))
    groups = zip(
        finished.model.group_names, finished.trainer.optimizers[0].param_groups, strict=True
    )
    assert {(".torus." in name, x["lr"]) for name, x in groups} == {(True, rate), (False, 1e-3)}


def test_noise_replaces_its_share_of_tokens_in_transfer_alone(tmp_path, host, text):
    def read(noise):
        model = {"transfer_noise": noise, "transfer_lr": 1e-3}
        config = runs.config(tmp_path / str(noise), host, text, model, {"batch_size": 16})
        with (
            mock.patch.object(transfer, "transfer_errors", wraps=transfer.transfer_errors) as first,
            mock.patch.object(base, "language_model_loss", wraps=base.language_model_loss) as later,
        ):
            runs.fit(config)
        return (
            torch.cat([call.args[3] for call in first.call_args_list]),
            torch.cat([call.args[1] for call in later.call_args_list]),
        )

    (clean, clean_later), (noisy, noisy_later) = read(0), read(0.25)
    assert (clean != noisy).float().mean() == pytest.approx(0.25, abs=0.04)
    assert len(noisy.unique()) > 1.5 * len(clean.unique())
    assert torch.equal(clean_later, noisy_later)  # in the second phase, and in validation


def test_a_run_with_noise_resumes_exactly(tmp_path, host, text):
    whole, broken = (
        runs.config(tmp_path / name, host, text, {"transfer_noise": 0.5}) for name in "ab"
    )
    runs.fit(whole)
    runs.fit(broken, "--trainer.max_steps=1")
    runs.fit(broken, "--ckpt_path=last")
    torch.testing.assert_close(*(runs.weights(tmp_path / name) for name in "ab"), atol=0, rtol=0)
