import copy
from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

import tiny
from tam import TamError, TorusConfig, replace_attention
from tam.hosts.architectures import attention_of
from tam.hosts.caches import CACHE
from tam.hosts.conversions import conversions
from tam.models.lengths import length_limit, usable_length

hosts = pytest.mark.parametrize("host", tiny.HOSTS)
PLAIN = TorusConfig(depth=1, lambda_distance=0)


def close(got, want, atol=2e-5):
    torch.testing.assert_close(got, want, atol=atol, rtol=1e-5)


def generate(model, ids, **options):
    out = model.generate(
        ids, max_new_tokens=20, min_new_tokens=20, do_sample=False, pad_token_id=0,
        output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    return torch.stack(out.logits, dim=1)


@hosts
@pytest.mark.parametrize("backend", ["sdpa", "chunked"])
def test_depth_one_without_a_penalty_is_the_host(host, backend):
    model, ids = tiny.model(host), tiny.tokens(2, 63)
    want = model(ids).logits
    assert replace_attention(model, "all", replace(PLAIN, backend=backend)) is model
    close(model(ids).logits, want)


@hosts
def test_future_tokens_cannot_change_the_past(host):
    model, ids = tiny.converted(host), tiny.tokens(2, 63)
    other = torch.cat([ids[:, :40], tiny.tokens(2, 23, seed=1)], dim=1)
    assert torch.equal(model(ids).logits[:, :40], model(other).logits[:, :40])
    assert not torch.allclose(model(ids).logits, tiny.model(host)(ids).logits, atol=0.1)


@hosts
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("window_size", [None, 4])
def test_cached_generation_equals_uncached(host, cache, window_size):
    model = tiny.converted(host, config=replace(tiny.ACTIVE, window_size=window_size))
    ids = tiny.tokens(2, 9)
    close(generate(model, ids, cache_implementation=cache), generate(model, ids, use_cache=False))


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_sliding_host_keeps_its_window_and_its_cache(cache):
    model = tiny.converted("qwen2", use_sliding_window=True, sliding_window=15, max_window_layers=1)
    ids = tiny.tokens(1, 9)
    close(generate(model, ids, cache_implementation=cache), generate(model, ids, use_cache=False))


@hosts
def test_reading_in_pieces_equals_reading_at_once(host):
    model, ids, cache = tiny.converted(host), tiny.tokens(2, 63), DynamicCache()
    pieces = [model(piece, **{CACHE: cache}).logits for piece in ids.split(25, dim=1)]
    close(torch.cat(pieces, dim=1), model(ids).logits)


@pytest.mark.parametrize(("host", "implementation"), tiny.IMPLEMENTATIONS)
def test_padded_equals_alone(host, implementation):
    model, ids = tiny.converted(host, attn_implementation=implementation), tiny.tokens(2, 30)
    right = torch.arange(30) < torch.tensor([[30], [17]])
    close(model(ids, attention_mask=right).logits[1, :17], model(ids[1:, :17]).logits[0])
    padded = generate(model, ids, attention_mask=right.flip(1).long())
    close(padded[1:], generate(model, ids[1:, 13:]))


@hosts
def test_packed_documents_do_not_see_one_another(host):
    model, ids = tiny.converted(host), tiny.tokens(1, 50)
    positions = torch.cat([torch.arange(20), torch.arange(30)])[None]
    packed = model(ids, position_ids=positions, use_cache=False).logits
    close(packed[:, 20:], model(ids[:, 20:]).logits)


@hosts
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(host, reentrant):
    model, ids, gradients = tiny.converted(host).train(), tiny.tokens(2, 40), []
    for _ in range(2):
        torch.manual_seed(1)  # GPT-2 has dropout
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append([parameter.grad.clone() for parameter in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    close(*gradients)


@hosts
@pytest.mark.parametrize("mode", ["autocast", "cast", "float32 layer in a cast model"])
def test_half_precision_stays_close(host, mode):
    model, ids = tiny.converted(host), tiny.tokens(2, 40)
    want = model(ids, labels=ids).loss
    if mode != "autocast":
        model.bfloat16()
    if "layer" in mode:
        attention_of(model, 0).float()
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        loss = model(ids, labels=ids).loss
        assert generate(model, ids).isfinite().all()
    loss.backward()
    assert loss.item() == pytest.approx(want.item(), rel=0.01)


@pytest.mark.parametrize("host", [host for host in tiny.HOSTS if host not in tiny.EAGER])
def test_flash2_works_in_a_padded_cached_host(host, flash_on_cpu):
    ids, mask = tiny.tokens(2, 30), (torch.arange(30) >= torch.tensor([[0], [13]])).long()
    logits = []
    for backend in ("flash2", "chunked"):
        model = tiny.converted(host, config=replace(tiny.ACTIVE, backend=backend)).half()
        attention_of(model, 0).float()
        cache = DynamicCache()
        model(ids[:, :-1], attention_mask=mask[:, :-1], **{CACHE: cache})
        logits.append(model(ids[:, -1:], attention_mask=mask, **{CACHE: cache}).logits)
    close(*logits, atol=0.03)


@hosts
def test_output_attentions_has_every_layer_of_an_eager_host(host):
    model = tiny.converted(host, layers=[0], attn_implementation="eager")
    weights = torch.stack(model(tiny.tokens(1, 20), output_attentions=True).attentions)
    close(weights.sum(-1), torch.ones(2, 1, 4, 20))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
         "original_max_position_embeddings": 32},
    ],
    ids=lambda rope: rope["rope_type"],
)  # fmt: skip
def test_a_key_a_lap_back_acts_as_one_at_its_wrapped_offset(rope):
    shape = {"num_hidden_layers": 1, "rope_parameters": {**rope, "rope_theta": 1e4}}
    ring = tiny.converted(config=replace(PLAIN, period=12, collar=3), **shape)
    ids, d = tiny.tokens(1, 40), torch.arange(39, -1, -1)
    wrapped = torch.where(d < 3, d, 3 + (d - 3) % 9)
    host = tiny.model(**shape)(ids, torch.ones_like(ids), position_ids=11 - wrapped[None])
    close(ring(ids).logits[:, -1], host.logits[:, -1])


def test_further_layers_take_other_settings_and_defaults_come_from_the_host():
    model = replace_attention(tiny.model("phi"), [1], TorusConfig())
    replace_attention(model, [0], TorusConfig(depth=2, period=40))
    found = {i: (c.depth, c.period, c.collar) for i, c in conversions(model).items()}
    assert found == {0: (2, 40, 10), 1: (4, 128, 32)}


def test_a_deep_copy_is_a_model_of_its_own():
    model, ids = tiny.converted(), tiny.tokens(1, 30)
    twin, want = copy.deepcopy(model), model(ids).logits
    model.model.rotary_emb.inv_freq.zero_()
    close(twin(ids).logits, want)


@pytest.mark.parametrize(
    ("model", "layers", "config", "message"),
    [
        ({}, [0], TorusConfig(depth=4), "depth 4 does not divide the 2 KV heads. Use one of 1, 2"),
        ({}, [0, 2], PLAIN, "layer 2 is out of range.*0 to 1"),
        ({}, [], PLAIN, "Give a list"),
        ({}, "first", PLAIN, "Give a list"),
        ({}, [0, 0], PLAIN, "twice"),
        ({}, [0], TorusConfig(depth=2, layout="channels"), "Use layout 'heads'"),
        ({}, [0], replace(PLAIN, collar=500), "smaller than period 128"),
        ({"host": "olmo"}, [0], PLAIN, "does not support the architecture 'olmo'.*phi"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
         [0], PLAIN, "'dynamic'"),
    ],
)  # fmt: skip
def test_a_refused_conversion_says_why_and_changes_nothing(model, layers, config, message):
    model = tiny.model(**model)
    with pytest.raises(TamError, match=message):
        replace_attention(model, layers, config)
    assert not conversions(model)


def test_a_layer_cannot_be_converted_twice():
    with pytest.raises(TamError, match=r"\[0\] are already converted"):
        replace_attention(tiny.converted(layers=[0]), "all", PLAIN)


def test_an_additive_bias_is_not_mistaken_for_a_mask():
    with pytest.raises(TamError, match="not additive biases"):
        tiny.converted()(tiny.tokens(1, 5), attention_mask=torch.randn(1, 1, 5, 5))


@pytest.mark.parametrize(
    ("host", "layers", "config", "usable"),
    [
        ("llama", "all", PLAIN, None),
        ("llama", "all", replace(PLAIN, wrap=False, window_size=127), None),
        ("llama", "all", replace(PLAIN, wrap=False, window_size=128), 128),
        ("llama", "all", replace(PLAIN, wrap=False), 128),
        ("llama", "all", replace(PLAIN, period=129, window_size=8), 128),
        ("llama", [0], PLAIN, 128),
        ("gpt2", "all", PLAIN, 128),
    ],
)
def test_length_is_unlimited_only_if_every_layer_is_safe(host, layers, config, usable):
    assert usable_length(tiny.converted(host, layers, config)) == usable


def test_a_longer_length_warns_on_rotary_hosts_and_is_refused_on_others():
    with pytest.warns(UserWarning, match="past the 128 tokens"):
        assert length_limit(tiny.model("phi"), 200) == 200
    with pytest.raises(TamError, match="128 learned positions"):
        length_limit(tiny.model("gpt2"), 200)
