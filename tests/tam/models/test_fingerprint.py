"""A checkpoint, a plan or a CSV identifies its base model by what that model computes."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import normalizers
from transformers import AutoModelForCausalLM

import runs
import tam
import tiny
from tam.models.provenance import check_identity, made_on

IDS = tiny.tokens(1, 30)


def add_adapter(folder, seed=0):
    """Returns the model that the folder then holds."""
    torch.manual_seed(seed)
    settings = LoraConfig(target_modules=["dense"], r=2, init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), settings)
    adapted.save_pretrained(folder)
    return adapted


def lower_case(folder):
    tokenizer = tiny.chat_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(folder)


def one_weight(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.gpt_neox.layers[1].mlp.dense_h_to_4h.bias.data[0] += 1e-3
    model.save_pretrained(folder.with_name("other"))
    shutil.move(folder.with_name("other") / "model.safetensors", folder / "model.safetensors")


def resave(folder, kind):
    model = AutoModelForCausalLM.from_pretrained(folder)
    weights = {name: x.clone() for name, x in model.state_dict().items()}
    (folder / "model.safetensors").unlink()
    if kind == "bin":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        model.double().save_pretrained(folder, max_shard_size=20_000)


@pytest.fixture
def moved(host, tmp_path):
    return shutil.copytree(host, tmp_path / "moved")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda f: tiny.edit(f, rope_parameters={"rope_theta": 50.0}),
            "rope_parameters.*50|config",
        ),
        (lambda f: tiny.edit(f, layer_norm_eps=0.1), "layer_norm_eps 0.1|another config"),
        (lower_case, "another tokenizer"),
        (lambda f: tiny.edit(f, "tokenizer_config.json", eos_token="The"), "another tokenizer"),
        (add_adapter, "another adapter"),
        (one_weight, "other weights"),
    ],
)
def test_a_host_that_computes_something_else_is_refused_by_name(
    host, checkpoint, moved, change, words
):
    change(moved)
    with pytest.raises(tam.TamError, match=f"different host.*({words})"):
        tam.load(checkpoint, host=moved)
    with pytest.raises(tam.TamError, match=f"another model.*({words})"):
        check_identity(made_on(tam.load(host)[0]), tam.load(moved)[0], "plan")


@pytest.mark.filterwarnings("error:.*was made for")
@pytest.mark.parametrize("name", ["gpt_neox", "gpt2"])  # which ties its head
@pytest.mark.parametrize("kind", ["bin", "sharded"])
def test_the_same_function_in_other_files_is_the_same_host(hosts, text, tmp_path, name, kind):
    runs.fit(runs.config(tmp_path, hosts(name), text, max_steps=1, logger=False))
    resave(moved := shutil.copytree(hosts(name), tmp_path / "moved"), kind)
    tiny.edit(moved, use_cache=False, transformers_version="4.0.0")
    here, there = (tam.load(tmp_path / "last.ckpt", host=x)[0] for x in (None, moved))
    assert torch.equal(here(IDS).logits, there(IDS).logits)
    check_identity(made_on(here), there, "plan")


def test_saved_rows_are_not_reused_under_another_tokenizer(moved, tmp_path):
    def reused():
        result = runs.evaluate("weat", tmp_path / "out", "--model", moved, "--limit", 2)
        return result["timing"]["examples_reused"]

    assert [reused(), reused()] == [0, 4]
    lower_case(moved)
    assert reused() == 0


def test_an_export_is_known_by_its_host(checkpoint, tmp_path):
    model, tokenizer = tam.load(checkpoint)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ours, theirs = made_on(model), made_on(tam.load(tmp_path)[0])
    assert "host_weights" in ours
    assert ours | {"model": "", "export": "yes"} == theirs | {"model": ""}
    with pytest.warns(UserWarning, match="its other weights may differ"):
        check_identity(ours, tam.load(tmp_path)[0], "plan")


def test_an_adapter_beside_the_weights_is_applied_and_trained_on(moved, text, tmp_path):
    plain, want = tam.load(moved)[0](IDS).logits, add_adapter(moved)(IDS).logits
    assert not torch.allclose(plain, want, atol=0.01)
    torch.testing.assert_close(tam.load(moved)[0](IDS).logits, want, atol=1e-4, rtol=0)
    trained = runs.fit(runs.config(tmp_path / "run", str(moved), text, max_steps=1)).model.model
    assert torch.equal(
        tam.load(tmp_path / "run/last.ckpt")[0](IDS).logits, trained.eval()(IDS).logits
    )
    tiny.edit(moved, "adapter_config.json", target_modules=["dense", "query_key_value"])
    with pytest.raises(tam.TamError, match="missing adapter keys"):
        tam.load(moved)
