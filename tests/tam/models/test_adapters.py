"""A model with an adapter gives peft's own logits, or is refused with the reason."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import runs
import tam
import tiny
from eval import cli

IDS = tiny.tokens(1, 30)


def with_adapter(folder, config, host="llama", dtype=torch.float32, size=1.0, **changes):
    """Saves both, and returns peft's logits."""
    tiny.save(folder, host, **changes)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), config)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += size * 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()(input_ids=IDS).logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("host", "targets"), [("llama", ["lm_head"]), ("llama", "all-linear"), ("gpt2", ["c_attn"])]
)
def test_lora_gives_pefts_logits_on_a_tied_head_and_in_every_precision(
    tmp_path, dtype, host, targets
):
    config = peft.LoraConfig(target_modules=targets)
    want = with_adapter(tmp_path, config, host, dtype, 0.3, tie_word_embeddings=True)
    model, _ = tam.load(tmp_path, dtype=dtype)
    torch.testing.assert_close(
        model(IDS).logits, want, atol=1e-4 * (dtype == torch.float32), rtol=0
    )

    model.save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.float32)
    merged = tam.load(tmp_path)[0](IDS).logits
    plain = tiny.model(host, tie_word_embeddings=True)(IDS).logits
    assert (again(IDS).logits - merged).norm() < 0.5 * (plain - merged).norm()


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["embed_tokens"]),
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["embedding", "DoRA", "IA3"],
)
def test_other_kinds_are_exact_in_float32_and_refused_in_half(tmp_path, config):
    want = with_adapter(tmp_path, config, tie_word_embeddings=True)
    torch.testing.assert_close(tam.load(tmp_path)[0](IDS).logits, want, atol=1e-3, rtol=0)
    with pytest.raises(tam.TamError, match=r"kind that cannot be applied.*Use dtype float32"):
        tam.load(tmp_path, dtype="bfloat16")


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3]
        ),
        peft.LoraConfig(target_modules=["q_proj"]),
    ],
    ids=["a prompt", "one that waits for a token", "one of a later peft"],
)
def test_a_kind_that_cannot_be_applied_is_not_called_damaged(tmp_path, config):
    with_adapter(tmp_path, config)
    if config.task_type is None:
        tiny.edit(tmp_path, "adapter_config.json", peft_type="LATER")
    with pytest.raises(tam.TamError, match="is of a kind that cannot be applied"):
        tam.load(tmp_path)


@pytest.mark.parametrize("change", ["converted", "extended further", "trained"])
def test_an_adapter_of_a_changed_model_never_loads_onto_the_unchanged_one(
    tmp_path, host, text, change
):
    if change == "converted":
        model = tam.replace_attention(tam.load(host)[0], [0])
    elif change == "trained":
        runs.fit(
            runs.config(tmp_path, host, text, {"layers": [], "lora": {"rank": 2}}, logger=False)
        )
        model, _ = tam.load(tmp_path / "last.ckpt")
    else:
        cli.main(["export", "--model", host, "--extend=200", "--out", str(tmp_path / "export")])
        model, _ = tam.load(tmp_path / "export")
        assert model.name_or_path == str(tmp_path / "export")
        tam.extend(model, 400)
    peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["dense"])
    ).save_pretrained(tmp_path / "a")
    base = json.loads((tmp_path / "a/adapter_config.json").read_text())["base_model_name_or_path"]
    assert "add adapters to its export" in base
    with pytest.raises((OSError, ValueError), match="add adapters to its export"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a")


def test_the_default_precision_is_float32_on_a_gpu_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert tam.models.precision.pick_dtype("auto", torch.device("cuda")) == torch.float32
