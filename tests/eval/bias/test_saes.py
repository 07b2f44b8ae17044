"""Loading and training sparse autoencoders."""

import json

import pytest
import torch
from safetensors.torch import save_file

import runs
import tam
from saes import random_sae, sae_config
from tam.models import sae_files
from tam.models.sae_files import load_sae, save_sae


@pytest.mark.parametrize("key", ["activation_fn_str", "activation_fn"])
def test_an_old_topk_config_never_has_more_than_k_features(tmp_path, key):
    coder, x = random_sae(), torch.randn(50, 32) * 5 + 2
    save_file(coder.tensors, tmp_path / sae_files.WEIGHTS)
    config = {"architecture": "standard", key: "topk", "activation_fn_kwargs": {"k": 3}}
    config |= {"apply_b_dec_to_input": False, "normalize_activations": "layer_norm"}
    (tmp_path / sae_files.CONFIG).write_text(json.dumps(config))
    loaded = load_sae(str(tmp_path), 0, 32)
    spread = x.std(-1, keepdim=True)
    pre = (x - x.mean(-1, keepdim=True)) / (spread + 1e-5) @ coder.W_enc + coder.b_enc
    want = pre * (pre >= pre.topk(3).values[:, -1:])
    torch.testing.assert_close(loaded.encode(x), want)
    torch.testing.assert_close(
        loaded.contribution(x, torch.arange(64)), want @ coder.W_dec * spread
    )


def test_saes_come_from_a_release_or_a_repository(tmp_path, monkeypatch):
    save_sae(coder := random_sae(), tmp_path / "v5_32k_layer_1", 1, "gpt2")
    names = [f"v5_32k_layer_{layer}/cfg.json" for layer in (1, 10, 11)]
    monkeypatch.setattr(sae_files, "list_repo_files", lambda repository: names)
    monkeypatch.setattr(sae_files, "hf_hub_download", lambda repository, name: str(tmp_path / name))
    for source in ("gpt2-small-attn-out-v5-32k", "someone/saes"):
        assert load_sae(source, 1, 32).fingerprint == coder.fingerprint


def test_training_explains_variance_and_resumes_exactly(tmp_path, checkpoint, text):
    (folder := tmp_path / "whole").mkdir()
    runs.fit(sae_config(folder, checkpoint, text), "--trainer.val_check_interval=30")
    explained = runs.scalars(folder, "explained_variance/layer_1")
    assert explained[60] > max(0.6, explained[1])
    assert 0 < max(runs.scalars(folder, "dead_features/layer_0").values()) < 1
    config = sae_config(tmp_path, checkpoint, text)
    runs.fit(config, "--trainer.max_steps=25")
    runs.fit(config, "--ckpt_path=last")
    assert len({load_sae(str(f / "sae"), 1, 32).fingerprint for f in (folder, tmp_path)}) == 1


def test_the_default_sae_is_refused_for_another_model_without_the_network():
    with pytest.raises(tam.TamError, match="the default, is for gpt2"):
        load_sae("gpt2-small-attn-out-v5-32k", 0, 2048, "microsoft/phi-1_5")


def test_sae_training_says_where_it_saved(tmp_path, checkpoint, text, capsys):
    flags = ["--trainer.max_steps=1", "--trainer.enable_progress_bar=true"]
    runs.fit(sae_config(tmp_path, checkpoint, text), *flags)
    assert f"Saved the SAEs in {tmp_path / 'sae'}" in capsys.readouterr().out
