"""Chosen sectors, against their definition written out one query at a time."""

import math
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reference import rotate
from tam import TamError, ToroidalAttention, TorusConfig
from tam.attention.cache.store import KVCache
from tam.attention.modules.torus import Torus
from tam.attention.sectors.packing import Packed

SECTORS = TorusConfig(
    depth=1, lambda_distance=0, calibrated=True, period=64, collar=16, anchors=3, exact_length=24,
    sectors=2, sector_size=4, votes=True,
)  # fmt: skip
OFFSETS = {12: 1, 16: 2, 48: 2}  # of the sectors, by collar
GAPS = {12: 12, 16: 16, 48: 16}  # the least offset of a key in a sector, by collar
FREQUENCIES = torch.tensor([0.9, 0.1], dtype=torch.float64)


def drawn(config, length, batch=1, seed=0):
    torch.manual_seed(seed)
    torus = Torus(config, 6, FREQUENCIES, (6, 3)).double()
    with torch.no_grad():
        for parameter in torus.parameters():
            parameter.normal_(std=0.4)
        torus.calibration.reach.uniform_()[0] = 0
    return torus, *(torch.randn(batch, n, length, 6, dtype=torch.float64) for n in (6, 3, 3))


def naive_choice(torus, v, i):
    config, voter, size = torus.config, torus.voter, torus.config.sector_size
    raw = v.transpose(0, 1).flatten(1) @ voter.weight.T + voter.bias
    direction = raw[:, :-2] / raw[:, :-2].norm(dim=1, keepdim=True)
    gap = GAPS[config.collar]
    tally = [0.0] * ((i - gap) // size + 1)
    for t in range(max(0, i - 47), i + 1):
        known = max(0, (t + 1 - gap // 2) // size)
        cosines = (direction[: known * size] @ direction[t]).view(known, size).amax(1)
        match = dict(enumerate(((cosines - 1) * voter.log_sharpness.exp()).exp().tolist()))
        wide = {s: max(match.get(s + d, 0) for d in (-1, 0, 1)) for s in match}
        say = float(raw[t, -2].exp().log1p() * raw[t + 1 : i + 1, -1].sigmoid().prod())
        say *= math.log((known + 1) / (sum(match.values()) + 0.5))
        for s in range(len(tally)):
            for weights, found in zip(voter.spread.tolist(), (match, wide), strict=True):
                tally[s] += say * sum(w * found.get(s + d - 2, 0) for d, w in enumerate(weights))
    return sorted(range(len(tally)), key=lambda s: (-tally[s], -s))[: config.sectors]


def in_sixteen_levels(x):
    low, high = x.detach().amin(-2, keepdim=True), x.detach().amax(-2, keepdim=True)
    low, step = low.half().double(), ((high - low) / 15).half().double()
    return x + (((x - low) / step).round().clamp(0, 15) * step + low - x).detach()


def naive(torus, q, k, v):
    """Of one row, (H, N, E)."""
    config, size, own = torus.config, torus.config.sector_size, torus.calibration
    at, outputs = torch.arange(q.shape[1])[:, None] * FREQUENCIES, []
    plain_q, plain_k = rotate(q, -at), rotate(k, -at).repeat_interleave(2, 0)
    values = v.repeat_interleave(2, 0)

    def scores(query, keys, offsets):
        turned = rotate(
            query[:, None].expand_as(keys), torch.tensor(offsets)[:, None] * FREQUENCIES
        )
        return (turned * keys).sum(-1) / 6**0.5

    for i in range(q.shape[1]):
        is_early = i < config.exact_length
        near = [j for j in range(i + 1) if is_early or i - j < config.collar or j < config.anchors]
        offsets = [i - j if is_early else min(i - j, config.collar) for j in near]
        s = scores(plain_q[:, i], plain_k[:, near], offsets)
        out = (s.softmax(-1)[:, None] @ values[:, near])[:, 0]
        with torch.no_grad():
            chosen = [] if is_early else naive_choice(torus, v, i)
        runs = [list(range(x * size, (x + 1) * size)) for x in chosen]
        readable = range(config.anchors, i - GAPS[config.collar] + 1)
        if far := [n for n, j in enumerate(j for run in runs for j in run) if j in readable]:
            far_k, far_v = (
                in_sixteen_levels(x[:, runs, :]).flatten(1, 2)[:, far] for x in (plain_k, values)
            )
            raw, extra = (
                scores(x, far_k, [OFFSETS[config.collar]] * len(far))
                for x in (plain_q[:, i], (plain_q[:, i, None] @ own.lens)[:, 0])
            )
            level, alpha = s.logsumexp(-1, keepdim=True), own.log_sharpness.exp()[:, None]
            both = torch.cat([s, level + alpha * (raw - level) + own.offset[:, None] + extra], 1)
            full = (both.softmax(-1)[:, None] @ torch.cat([values[:, near], far_v], 1))[:, 0]
            out = out + own.reach.detach().repeat_interleave(2)[:, None] * (full - out)
        outputs.append(out)
    return torch.stack(outputs, dim=1)


@pytest.mark.parametrize("backend", ["sdpa", "chunked"])
@pytest.mark.parametrize(("exact", "collar"), [(0, 16), (24, 16), (24, 12), (64, 48), (0, 48)])
def test_outputs_and_gradients_follow_the_definition(backend, exact, collar):
    config = replace(SECTORS, backend=backend, exact_length=exact, collar=collar, sector_size=3)
    torus, *inputs = drawn(config, 90)
    wanted = [*(x.requires_grad_() for x in inputs), *list(torus.calibration.parameters())[:3]]
    got, want = torus(*inputs, inv_freq=FREQUENCIES)[0][0], naive(torus, *(x[0] for x in inputs))
    torch.testing.assert_close(got, want)
    grad = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(x, wanted, grad) for x in (got, want)))


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.sampled_from([0, 3, 41, 70, 99]),
    st.sampled_from([(0, 16), (24, 16), (0, 48), (64, 48)]),
)
@torch.no_grad()
def test_padding_pieces_and_single_tokens_change_nothing(seed, padding, lengths):
    config = replace(SECTORS, exact_length=lengths[0], collar=lengths[1])
    torus, *inputs = drawn(config, 100, batch=2, seed=seed)
    mask = torch.arange(100) >= torch.tensor([0, padding])[:, None, None, None]
    at = (torch.arange(100) - torch.tensor([[0], [padding]])).clamp(min=0)
    rng, cache, pieces = random.Random(seed), KVCache(torus.config), []
    while (start := cache.length) < 100:
        rows = slice(start, start + rng.choice([1, 1, 1, 2, 9, 40]))
        options = {"mask": mask[..., : rows.stop], "turned_by": at[:, rows], "past": cache}
        pieces.append(torus(*(x[:, :, rows] for x in inputs), inv_freq=FREQUENCIES, **options)[0])
    whole = torus(*inputs, mask=mask, turned_by=at, inv_freq=FREQUENCIES)[0]
    for row, start in enumerate([0, padding]):
        alone = torus(*(x[row, None, :, start:] for x in inputs), inv_freq=FREQUENCIES)[0][0]
        torch.testing.assert_close(whole[row, :, start:], alone)
        torch.testing.assert_close(torch.cat(pieces, dim=2)[row, :, start:], alone)


def test_packing_is_within_half_a_level_and_takes_five_bits_a_number():
    k, v = 100 + torch.randn(2, 3, 32, 8), torch.randn(2, 3, 32, 8)
    v[..., 0] = 1  # a channel with no range
    packed = Packed.of(k, v).narrowed()
    assert packed.nbytes * 8 == 5 * (k.numel() + v.numel())
    for got, want in zip(packed.unpacked(k.dtype), (k, v), strict=True):
        level = (want.amax(2, keepdim=True) - want.amin(2, keepdim=True)) / 15
        assert ((got - want).abs() <= 0.51 * level).all()


@pytest.mark.parametrize(("size", "spread"), [(250.3, 0.01), (-1e5, 1.0), (0.0, 1e6)])
def test_a_channel_that_float16_cannot_place_is_still_within_half_a_level(size, spread):
    k, v = torch.randn(2, 2, 3, 32, 8)
    k[..., 0] = v[..., 1] = size + spread * torch.randn(2, 3, 32)
    for got, want in zip(Packed.of(k, v).narrowed().unpacked(k.dtype), (k, v), strict=True):
        level = (want.amax(2, keepdim=True) - want.amin(2, keepdim=True)) / 15
        assert ((got - want).abs() <= 0.55 * level + 2**-8).all()


@torch.no_grad()
def test_the_cache_grows_by_packed_keys_and_marks_alone():
    layer, sizes = (
        ToroidalAttention(256, 4, replace(SECTORS, period=128, collar=64, sector_size=32)),
        [],
    )
    layer.torus.calibration.reach[:2] = 0
    cache = layer.new_cache()
    for _ in range(2):
        layer(torch.randn(1, 1024, 256), cache=cache)
        sizes.append(cache.nbytes)
    assert (sizes[1] - sizes[0]) / 1024 == pytest.approx(2 * 128 * 5 / 8 + 66 * 4, rel=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gear": 2}, "take the place of gear"),
        ({"calibrated": False}, "and calibrated"),
        ({"sectors": 0}, "need sectors above 0"),
        ({"sector_size": 9}, "at most half of collar 16"),
        ({"backend": "triton"}, "'triton' cannot read sectors"),
        ({"votes": False}, "No layer has chosen sectors"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(TamError, match=message):
        ToroidalAttention(16, 2, replace(SECTORS, **changes))(torch.randn(1, 50, 16))


def test_weights_are_given_within_the_exact_length_only():
    layer, x = ToroidalAttention(16, 2, SECTORS), torch.randn(1, 25, 16)
    out, weights = layer(x[:, :24], return_attention=True)
    torch.testing.assert_close(out, layer(x)[:, :24])
    assert weights[0, 0, -1].all()
    with pytest.raises(TamError, match="weights for 24 tokens at most"):
        layer(x, return_attention=True)
