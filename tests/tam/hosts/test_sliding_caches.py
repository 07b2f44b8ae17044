"""Base models with sliding layers of their own, whose KV caches drop all but the last keys."""

from itertools import accumulate, pairwise

import pytest
import torch
from transformers import DynamicCache, StaticCache

import tam
import tiny
from tam.hosts.caches import CACHE

WINDOW, LENGTH = 16, 150  # longer than the torus's period, and than the trained length
FULL, SLIDING = 0, 1
HOST = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": SLIDING}
MODELS = {
    "sliding layer": lambda **more: tiny.converted("qwen2", [SLIDING], **HOST, **more),
    "full layer": lambda **more: tiny.converted("qwen2", [FULL], **HOST, **more),
    "extended": lambda **more: tam.extend(tiny.model("qwen2", **HOST, **more), 400, sectors=0),
}
CACHES = {"dynamic": DynamicCache, "static": lambda config: StaticCache(config, LENGTH + 10)}
PROMPTS = {  # the sizes of the pieces; the tokens after them come one at a time
    "shorter than the window": [5],
    "whole": [120],
    "in pieces": [7, 6, 5, WINDOW, 2, 50, WINDOW - 1, 29],
}


def close(got, want):
    torch.testing.assert_close(got, want, atol=5e-5, rtol=1e-5)


def decode(model, cache, ids, mask, pieces):
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    edges = [0, *accumulate(pieces), *range(sum(pieces) + 1, LENGTH + 1)]
    logits = [
        model(
            ids[:, begin:end],
            attention_mask=mask[:, :end],
            position_ids=positions[:, begin:end],
            **{CACHE: cache},
        ).logits
        for begin, end in pairwise(edges)
    ]
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("padding", [0, 21])
@torch.no_grad()
def test_decoding_past_the_window_equals_reading_at_once(name, kind, prompt, padding):
    model, ids = MODELS[name](), tiny.tokens(2, LENGTH)
    mask = (torch.arange(LENGTH) >= torch.tensor([[0], [padding]])).long()
    cache = CACHES[kind](config=model.config)
    logits = decode(model, cache, ids, mask, PROMPTS[prompt])
    assert cache.layers[SLIDING].keys.shape[2] <= WINDOW
    close(logits[0], model(ids[:1], use_cache=False).logits[0])
    close(logits[1, padding:], model(ids[1:, padding:], use_cache=False).logits[0])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_generating_from_a_padded_prompt_equals_reading_at_once(name, kind, implementation):
    model, ids = MODELS[name](attn_implementation=implementation), tiny.tokens(2, 120)
    mask = (torch.arange(120) >= torch.tensor([[0], [110]])).long()
    out = model.generate(
        ids, attention_mask=mask, cache_implementation=kind, max_new_tokens=30, min_new_tokens=30,
        do_sample=False, pad_token_id=0, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    for row, start in enumerate((0, 110)):
        want = model(out.sequences[row, None, start:-1], use_cache=False).logits[0, -30:]
        close(torch.stack(out.logits, dim=1)[row], want)


def test_a_converted_sliding_layer_sees_only_its_window():
    model = tiny.converted("qwen2", **HOST | {"max_window_layers": 0, "num_hidden_layers": 1})
    ids = tiny.tokens(1, 40)
    other = torch.cat([tiny.tokens(1, 10, seed=1), ids[:, 10:]], dim=1)
    changed = (model(ids).logits != model(other).logits).any(-1)[0]
    assert changed.tolist() == [position < 9 + WINDOW for position in range(40)]
