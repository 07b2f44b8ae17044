"""Features of some base models: sliding windows, soft caps, scaled logits and RoPE variants."""

from dataclasses import replace

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

import eval
import runs
import tam
import tiny
from checks import every
from eval.scoring.generation import generate
from eval.tasks.longcontext.baselines import baseline
from tam.data.facts import Planted
from tam.hosts.architectures import ARCHITECTURES, head_of
from tam.hosts.conversions import conversions
from tam.hosts.rotary import rotary_of
from tam.hosts.sliding import global_layers
from tam.training.extension.reading import Reading
from tam.training.losses import language_model_loss

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}


def close(got, want):
    torch.testing.assert_close(got, want, atol=3e-4, rtol=0)


def exported(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return tam.load(folder)[0]


def test_every_architecture_has_a_tiny_model():
    assert tiny.HOSTS.keys() == ARCHITECTURES.keys()


@pytest.mark.parametrize("host", tiny.HOSTS)
def test_the_head_and_the_training_loss_are_the_models_own(host):
    model, ids = tiny.model(host), tiny.tokens(2, 30)
    out = model(ids, labels=ids)
    close(head_of(model)(model.base_model(ids).last_hidden_state), out.logits)
    close(language_model_loss(model, ids).mean(), out.loss)


@pytest.mark.parametrize("host", ["mistral", "granite", "smollm3", "gemma2", "gemma3_text"])
def test_calibration_reads_a_text_as_the_model_does(host):
    model, ids = tiny.calibrated(host), tiny.tokens(1, 1100)
    reading = Reading(model, Planted(ids[0].numpy(), ids[0].numpy() > 0, []))
    whole = model.base_model(ids, use_cache=False).last_hidden_state[0]
    close(reading.read(), whole)
    close(reading.states(300, 340), whole[300:340])
    assert list(conversions(model)) == global_layers(model.config)


@pytest.mark.parametrize("host", ["smollm3", "gemma3_text"])
def test_a_calibration_trains_and_loads(tmp_path, hosts, text, host):
    config = runs.extension_config(tmp_path, hosts(host), text, limit_val_batches=0)
    trained, ids = runs.fit(config, "--model.steps", 1).model.model, tiny.tokens(1, 300)
    assert every(x.any() for name, x in runs.weights(tmp_path).items() if name.endswith(".lens"))
    close(tam.load(tmp_path / "last.ckpt")[0](ids).logits, trained(ids).logits)


def test_each_layer_turns_by_its_own_frequencies_or_by_none():
    gemma, smol = tiny.model("gemma3_text"), tiny.model("smollm3")
    bases = [rotary_of(gemma, layer).inv_freq[3] ** -2 for layer in (0, 1)]
    assert bases == pytest.approx([1e4, 1e6], 1e-4)
    assert [rotary_of(smol, layer) is None for layer in (0, 1)] == [False, True]
    unturned = {"num_hidden_layers": 1, "no_rope_layers": [0]}
    model, ids = tiny.model("smollm3", **unturned), tiny.tokens(1, 400)
    want = model(ids).logits
    close(tam.extend(model, 400, sectors=0)(ids).logits, want)


@pytest.mark.parametrize("host", ["mistral", "phi3"])
def test_a_window_in_every_layer_is_kept_by_a_swap_and_lifted_by_extension(host, tmp_path):
    windowed, ids = {"sliding_window": 48, "num_hidden_layers": 1}, tiny.tokens(1, 200)
    want = tiny.model(host, **windowed)(ids).logits
    close(tiny.converted(host, config=tiny.RING, **windowed)(ids).logits, want)
    with pytest.raises(tam.TamError, match="sliding window of their own"):
        tiny.converted(host, config=replace(tiny.RING, gear=2), **windowed)

    extended = tam.extend(tiny.model(host, **windowed), 200)
    short = tiny.model(host, num_hidden_layers=1, sliding_window=None, max_position_embeddings=48)
    close(extended(ids).logits, tam.extend(short, 200)(ids).logits)
    close(exported(extended, tmp_path)(ids).logits, extended(ids).logits)


def test_a_calibrations_untouched_model_has_its_window_back(tmp_path, text):
    host = tiny.save(tmp_path / "host", "mistral", sliding_window=64)
    config = runs.extension_config(tmp_path / "run", host, text, limit_val_batches=0)
    module, ids = runs.fit(config, "--trainer.max_steps", 1).model, tiny.tokens(1, 100)
    with module.untouched():
        close(module.model(ids).logits, tam.load(host)[0](ids).logits)
    assert module.model.config.sliding_window is None


def test_a_kernel_with_no_cap_is_refused():
    with pytest.raises(tam.TamError, match="caps its attention scores, which backend 'flash2'"):
        tiny.converted("gemma2", config=replace(tiny.RING, backend="flash2"))(tiny.tokens(1, 5))


def test_yarn_scales_only_the_layers_that_see_far():
    model = tiny.model("gemma3_text")
    before = [rotary_of(model, layer).inv_freq for layer in (0, 1)]
    baseline("yarn", 4.0, model.config).apply(model)
    assert [torch.equal(rotary_of(model, i).inv_freq, before[i]) for i in (0, 1)] == [True, False]


def test_longrope_converts_extends_and_exports_on_both_sides_of_its_switch(tmp_path):
    host, ids = tiny.model("phi3", **tiny.LONGROPE), tiny.tokens(1, 300)
    ring = tiny.converted("phi3", config=tiny.RING, **tiny.LONGROPE)
    for length in (30, 100):
        close(ring(ids[:, :length]).logits, host(ids[:, :length]).logits)
    extended = tam.extend(host, 400)
    close(exported(extended, tmp_path)(ids).logits, extended(ids).logits)


@torch.no_grad()
def test_generation_reads_again_when_longrope_switches():
    model, ids = tiny.converted("phi3", **tiny.LONGROPE), tiny.tokens(1, 35)
    (got,) = generate(model, ids.tolist(), 15, stop=[])
    for _ in range(15):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    assert got == ids[0, 35:].tolist()


@pytest.mark.parametrize("rope", [DYNAMIC, tiny.LONGROPE], ids=["dynamic", "longrope"])
def test_no_window_rescales_another(rope, tmp_path):
    host = "llama" if rope is DYNAMIC else "phi3"
    tokens = tiny.tokenizer()(prose := tiny.prose(400))["input_ids"]
    length = len(tokens) - (150 if rope is DYNAMIC else 30)
    (tmp_path / "text.txt").write_text(prose)
    settings = {"max_length": length, "stride": length, "batch_size": 2}
    with pytest.warns(UserWarning, match="past the 128 tokens"):
        result = eval.evaluator("perplexity", data=tmp_path / "text.txt", **settings).run(
            tiny.model(host, **rope), tiny.tokenizer()
        )
    last = torch.tensor(tokens[length:])
    logits = tiny.model(host, **rope)(last[None, :-1]).logits[0]
    alone = torch.nn.functional.cross_entropy(logits, last[1:]).item()
    assert result.samples[1]["nll"] / result.samples[1]["tokens"] == pytest.approx(alone, 1e-5)


def test_gemma_3_with_vision_opens_as_its_language_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
              "num_attention_heads": 2, "image_size": 28, "patch_size": 14}  # fmt: skip
    text = tiny.model("gemma3_text", final_logit_softcapping=None).config
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    whole, ids = Gemma3ForConditionalGeneration(config).eval(), tiny.tokens(1, 50)
    whole.save_pretrained(tmp_path / "whole")
    tiny.tokenizer().save_pretrained(tmp_path / "whole")
    model = tam.replace_attention(tam.load(tmp_path / "whole")[0], "all", tiny.RING)
    close(model(ids).logits, whole(input_ids=ids).logits)
    close(exported(model, tmp_path / "export")(ids).logits, model(ids).logits)


def test_a_depth_that_does_not_fit_three_kv_heads_names_those_that_do():
    shape = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    with pytest.raises(tam.TamError, match=r"3 KV heads\. Use one of 1, 3"):
        tam.replace_attention(tiny.model(**shape), [0])
