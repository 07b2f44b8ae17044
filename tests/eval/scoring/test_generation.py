"""Generating in batches, and past the trained length."""

import pytest
import torch

import tiny
from eval.scoring import generation
from eval.tasks.longcontext.baselines import baseline
from tam.models.lengths import usable_length


@pytest.mark.parametrize("host", tiny.HOSTS)
def test_batched_generation_in_pieces_equals_plain_generation(monkeypatch, host):
    monkeypatch.setattr("eval.scoring.reading.PIECE", 16)
    model, batch = tiny.converted(host), [tiny.tokens(1, n, n) for n in (70, 9, 33)]
    with torch.no_grad():
        got = generation.generate(
            model, [ids[0].tolist() for ids in batch], 12, {0}, min_new_tokens=12
        )
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    assert got == [model.generate(ids, **options)[0, -12:].tolist() for ids in batch]


def test_generation_stops_but_not_before_its_least_length():
    model, prompt = tiny.model(), [[5, 6, 7]]
    (free,) = generation.generate(model, prompt, 6, set())
    assert generation.generate(model, prompt, 6, {free[3]}) == [free[: free.index(free[3])]]
    assert generation.generate(model, prompt, 6, {free[0]}, min_new_tokens=1)[0]


def test_the_ring_is_the_host_within_its_context_and_generates_past_it():
    host, ring, ids = (
        tiny.model("phi"),
        tiny.converted("phi", config=tiny.RING),
        tiny.tokens(1, 300),
    )
    assert torch.equal(ring(ids[:, :128]).logits, host(ids[:, :128]).logits)
    options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(
        ring.generate(ids, prefill_chunk_size=64, **options),
        ring.generate(ids, use_cache=False, **options),
    )


def test_self_extend_regroups_only_the_keys_beyond_its_window():
    model, ids = tiny.model(num_hidden_layers=1), tiny.tokens(1, 300)
    j = torch.arange(300)
    offsets = torch.where(299 - j < 16, 299 - j, 299 // 4 - j // 4 + 16 - 16 // 4)
    want = model(ids, torch.ones_like(ids), position_ids=100 - offsets[None]).logits[:, -1]
    baseline("self_extend", [4, 16], model.config).apply(model)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits[:, -1], want, atol=1e-4, rtol=0)
        assert usable_length(model) == (128 - 16 + 4) * 4
        batch = [ids[0, :90].tolist(), ids[0, :41].tolist()]
        assert generation.generate(model, batch, 5, set())[1:] == generation.generate(
            model, batch[1:], 5, set()
        )
