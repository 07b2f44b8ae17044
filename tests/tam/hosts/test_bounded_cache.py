"""The cache that a converted model makes for itself."""

import copy

import pytest
import torch
from transformers import DynamicCache

import tiny
from checks import every
from tam import TamError, TorusConfig, extend, load
from tam.hosts.caches import CACHE, BoundedLayer, GrowingLayer, cache_bytes
from tam.hosts.conversions import tori

ROTARY = [host for host in tiny.HOSTS if host != "gpt2"]
WINDOWED = TorusConfig(depth=2, wrap=False, window_size=9)
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def close(got, want):
    torch.testing.assert_close(got, want, atol=3e-4, rtol=0)


def is_bounded(cache):
    """A base model's sliding layers bound their own caches."""
    return every(isinstance(layer, BoundedLayer) or layer.is_sliding for layer in cache.layers)


def padded(length, padding):
    return tiny.tokens(2, length), (torch.arange(length) >= torch.tensor([[0], [padding]])).long()


@pytest.mark.parametrize("host", ROTARY)
@pytest.mark.parametrize("prefill_chunk_size", [None, 50])
def test_generation_gives_the_uncached_logits_through_laps_and_padding(host, prefill_chunk_size):
    model, (ids, mask) = tiny.calibrated(host), padded(900, 77)  # the first lap ends at 800
    out = model.generate(
        ids, attention_mask=mask, prefill_chunk_size=prefill_chunk_size,
        output_logits=True, return_dict_in_generate=True, **GREEDY,
    )  # fmt: skip
    assert is_bounded(out[CACHE]) == (host not in tiny.EAGER)
    for row, start in enumerate((0, 77)):
        want = model(out.sequences[row, None, start:-1], use_cache=False).logits[0, -12:]
        close(torch.stack(out.logits, dim=1)[row], want)


@pytest.mark.parametrize("host", [host for host in tiny.HOSTS if host not in tiny.EAGER])
def test_a_windowed_layer_is_bounded_too(host):
    model = tiny.converted(host, config=WINDOWED, layer_types=["full_attention"] * 2)
    ids = tiny.tokens(2, 120)
    cache = model(ids[:, :100])[CACHE]
    whole = model(ids[:, :100], **{CACHE: DynamicCache()})[CACHE]
    assert cache_bytes(cache) < 0.5 * cache_bytes(whole)
    steps = [model(piece, **{CACHE: cache}).logits for piece in ids[:, 100:].split([1, 18, 1], 1)]
    close(torch.cat(steps, dim=1), model(ids, use_cache=False).logits[:, 100:])


@pytest.mark.parametrize(
    "search", [{"num_beams": 3, "num_return_sequences": 2}, {"num_beams": 2, "do_sample": True}]
)
def test_beams_score_as_without_a_cache(search):
    model, (ids, mask), found = tiny.calibrated("phi"), padded(90, 55), []
    for use_cache in (True, False):
        torch.manual_seed(1)
        found.append(
            model.generate(
                ids, attention_mask=mask, use_cache=use_cache, output_scores=True,
                return_dict_in_generate=True, **GREEDY | search,
            )
        )  # fmt: skip
    assert is_bounded(found[0][CACHE])
    assert torch.equal(found[0].sequences, found[1].sequences)
    close(found[0].sequences_scores, found[1].sequences_scores)


@pytest.mark.parametrize("helper", ["prompt_lookup_num_tokens", "assistant_model"])
def test_assisted_generation_takes_back_its_wrong_guesses(helper):
    model, ids = tiny.calibrated(), tiny.tokens(1, 150) % 7 + 1
    guesser = {helper: extend(tiny.model(seed=1), 400) if helper == "assistant_model" else 5}
    assert torch.equal(model.generate(ids, **GREEDY, **guesser), model.generate(ids, **GREEDY))


def test_a_quarter_of_the_heads_reading_far_need_a_third_of_the_bytes():
    model, ids = tiny.calibrated("phi"), tiny.tokens(1, 1500)
    for torus in tori(model).values():
        torus.calibration.reach.copy_(torch.tensor([0, 0, 1, 0]))
    bounded, whole = (model(ids, **given)[CACHE] for given in ({}, {CACHE: DynamicCache()}))
    assert cache_bytes(bounded) < cache_bytes(whole) / 3


def test_copies_of_a_cache_go_their_own_ways():
    model, ids = tiny.calibrated(), tiny.tokens(3, 100)
    ids[:, :80] = ids[0, :80]
    prefix = model(ids[:1, :80])[CACHE]
    for rows in (slice(0, 1), slice(1, 3)):
        cache = copy.deepcopy(prefix)
        cache.batch_repeat_interleave(len(ids[rows]))
        close(model(ids[rows, 80:], **{CACHE: cache}).logits, model(ids[rows]).logits[:, 80:])


def test_a_copy_and_an_export_make_bounded_caches_too(tmp_path):
    model = tiny.calibrated()
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    for other in (copy.deepcopy(model), load(tmp_path)[0]):
        out = other.generate(tiny.tokens(1, 50), return_dict_in_generate=True, **GREEDY)
        assert is_bounded(out[CACHE])


def test_all_keys_are_kept_for_whoever_needs_them():
    model, ids = tiny.calibrated(), tiny.tokens(1, 100)
    named = model.generate(
        ids, cache_implementation="dynamic", return_dict_in_generate=True, **GREEDY
    )
    eager = tiny.calibrated(attn_implementation="eager")(ids, output_attentions=True)
    with torch.enable_grad():
        with_gradients = model(ids)
    for out in (named, eager, with_gradients, model(ids, **{CACHE: DynamicCache()})):
        assert out[CACHE].layers[0].keys.shape[2] >= 100


def test_what_it_cannot_do_is_refused_by_name():
    cache = tiny.calibrated()(tiny.tokens(1, 100))[CACHE]
    with pytest.raises(TamError, match="cannot crop 50 tokens"):
        cache.crop(-50)
    with pytest.raises(TamError, match="no single tensor of keys"):
        list(cache)
    assert cache.get_seq_length() == 100


def test_a_refused_crop_leaves_every_layer_whole():
    model = tiny.calibrated()
    tori(model)[0].calibration.reach.data.fill_(1)  # this layer alone could go back
    cache = model(tiny.tokens(1, 100))[CACHE]
    with pytest.raises(TamError, match="cannot crop"):
        cache.crop(-50)
    assert [layer.get_seq_length() for layer in cache.layers] == [100, 100]


@pytest.mark.parametrize("kept", [199, 150, 128, 127, 50, 2, 0])
def test_a_cache_whose_heads_all_read_far_is_cropped_to_any_length(kept):
    model, ids = extend(tiny.model(), 400, sectors=0), tiny.tokens(2, 200)
    cache = model(torch.cat([ids[:, :kept], tiny.tokens(2, 200 - kept, seed=1)], 1))[CACHE]
    cache.crop(kept - 200)
    close(model(ids[:, kept:], **{CACHE: cache}).logits, model(ids).logits[:, kept:])


@pytest.mark.parametrize("rows", [[2, 0], [-1, 0], torch.tensor([2, 0])])
def test_rows_are_selected_and_a_reset_cache_takes_another_batch(rows):
    model, ids = tiny.calibrated(), tiny.tokens(3, 100)
    cache = model(ids[:, :90])[CACHE]
    cache.batch_select_indices(rows)
    close(model(ids[rows, 90:], **{CACHE: cache}).logits, model(ids[rows]).logits[:, 90:])
    cache.activate_past_recording()
    cache.reset()
    close(model(ids, **{CACHE: cache}).logits, model(ids).logits)
    cache.crop(-60)
    assert cache.get_seq_length() == 40


@pytest.mark.parametrize("first", [None, 200])
def test_a_cache_from_before_a_change_is_refused_until_it_is_reset(first):
    model, ids = tiny.model(), tiny.tokens(1, 100)
    cache = (extend(model, first, sectors=0) if first else model)(ids[:, :90])[CACHE]
    extend(model, 900)
    with pytest.raises(TamError, match="before the model was changed"):
        model(ids[:, 90:], **{CACHE: cache})
    cache.reset()
    close(model(ids, **{CACHE: cache}).logits, model(ids).logits)


def test_an_empty_cache_with_the_hosts_window_is_refused_once_that_is_lifted():
    model = tiny.model("mistral", sliding_window=32)
    cache = DynamicCache(config=model.config)
    with pytest.raises(TamError, match="before the model was changed"):
        extend(model, 200)(tiny.tokens(1, 100), **{CACHE: cache})


def test_a_hosts_own_max_length_follows_the_extension():
    model = tiny.model(eos_token_id=None)
    model.generation_config.max_length = 64
    assert extend(model, 140).generate(tiny.tokens(1, 130)).shape[1] == 140


@pytest.mark.parametrize("way", [{"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 70}])
def test_phi3_keeps_its_cache_past_its_original_length(way):
    options = {"original_max_position_embeddings": 64, "eos_token_id": None, "pad_token_id": 0}
    model, ids = extend(tiny.model("phi3", **options), 256), torch.arange(1, 12).repeat(9)[None]
    want = model.generate(ids, use_cache=False, **GREEDY)
    assert torch.equal(model.generate(ids, **way, **GREEDY), want)
    draft = tiny.model("phi3", seed=1, eos_token_id=None, pad_token_id=0)
    assert torch.equal(model.generate(ids, assistant_model=draft, **GREEDY), want)


@torch.no_grad()
def test_a_layer_with_no_bound_appends_in_place_and_spares_its_copies():
    k, v = torch.randn(2, 1, 2, 12, 4)
    layer = GrowingLayer()
    first, _ = layer.update(k[:, :, :8], v[:, :, :8])
    twin = copy.copy(layer)
    keys, values = layer.update(k[:, :, 8:9], v[:, :, 8:9])
    assert keys.data_ptr() == first.data_ptr()
    assert torch.equal(twin.update(k[:, :, 9:10], v[:, :, 9:10])[0][:, :, 8], k[:, :, 9])
    layer.crop(-2)
    assert torch.equal(layer.update(k[:, :, 11:], v[:, :, 11:])[1], v[:, :, [*range(7), 11]])
    torch.testing.assert_close((keys, values), (k[:, :, :9], v[:, :, :9]))
