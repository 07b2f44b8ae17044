"""Inside a kernel: loading, turning and multiplying tiles of tokens.

A tile (T, W) is a tuple of one or two slabs of channels: see `Channels`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

TURNS_PER_RADIAN = tl.constexpr(1 / (2 * math.pi))
PI = tl.constexpr(math.pi)


class Head(NamedTuple):
    """Indices along B, G, D and R. They are int64, so that no address overflows."""

    batch: tl.tensor
    group: tl.tensor
    platter: tl.tensor
    repeat: tl.tensor


@triton.jit
def head_at(index, groups, depth, repeats):
    index = index.to(tl.int64)
    platters = index // repeats
    return Head(
        platters // depth // groups, platters // depth % groups, platters % depth, index % repeats
    )


@triton.jit
def key_head(batch, group, platter):
    zero = tl.full((), 0, tl.int64)
    return Head(batch, group, zero + platter, zero)


@triton.jit
def addresses(view, head, tokens):
    """(T, 1): those of these tokens' first channels."""
    start = view.data + head.batch * view.batch + head.group * view.group
    start += head.platter * view.platter + head.repeat * view.repeat
    return start + tokens.to(tl.int64)[:, None] * view.token


@triton.jit
def _channel(channels, SLAB: tl.constexpr):
    return tl.arange(0, channels.SLABS[SLAB]) + SLAB * channels.SLABS[0]


@triton.jit
def load(channels, rows, PARTNERS: tl.constexpr = False):
    """The tile at these `addresses`; or with the two channels of each rotary plane swapped."""
    tile = ()
    for slab in tl.static_range(len(channels.SLABS)):
        channel = _channel(channels, slab)
        source = channel
        if PARTNERS:
            step = tl.where(channel < channels.PLANES, channels.PLANES, -channels.PLANES)
            source = channel + tl.where(channel < 2 * channels.PLANES, step, 0)
            source = tl.max_contiguous(tl.multiple_of(source, channels.RUN), channels.RUN)
        if slab * channels.SLABS[0] + channels.SLABS[slab] <= channels.WIDTH:
            tile += (tl.load(rows + source[None, :]),)
        else:
            tile += (tl.load(rows + source[None, :], channel[None, :] < channels.WIDTH, 0.0),)
    return tile


@triton.jit
def store(channels, rows, wanted, tile):
    for slab in tl.static_range(len(channels.SLABS)):
        channel = _channel(channels, slab)[None, :]
        tl.store(rows + channel, tile[slab], wanted[:, None] & (channel < channels.WIDTH))


@triton.jit
def zeros(channels, TOKENS: tl.constexpr):
    tile = ()
    for slab in tl.static_range(len(channels.SLABS)):
        tile += (tl.full((TOKENS, channels.SLABS[slab]), 0, tl.float32),)
    return tile


@triton.jit
def scaled(tile, factor):
    result = ()
    for slab in tl.static_range(len(tile)):
        result += (tile[slab] * factor,)
    return result


@triton.jit
def added(a, b):
    result = ()
    for slab in tl.static_range(len(a)):
        result += (a[slab] + b[slab],)
    return result


@triton.jit
def products(a, b):
    """a bᵀ, in float32. Three TF32 products keep the precision of float32 inputs."""
    total = tl.dot(a[0], tl.trans(b[0]), input_precision="tf32x3")
    if len(a) > 1:
        total = tl.dot(a[1], tl.trans(b[1]), total, input_precision="tf32x3")
    return total


@triton.jit
def mixed_into(total, weights, tile):
    """total + weights · tile"""
    weights = weights.to(tile[0].dtype)
    result = ()
    for slab in tl.static_range(len(tile)):
        result += (tl.dot(weights, tile[slab], total[slab], input_precision="tf32x3"),)
    return result


@triton.jit
def _sine(phase):
    """Of an int32 angle in 2⁻³² turns. The library's sine would spend far more on reducing it."""
    x = phase.to(tl.float32) * 2.0**-31
    x = tl.where(x > 0.5, 1 - x, tl.where(x < -0.5, -1 - x, x)) * PI
    square = x * x
    series = 1 / 362880 - square * (1 / 39916800)
    series = 1 / 120 + square * (square * series - 1 / 5040)
    return x + x * square * (square * series - 1 / 6)


@triton.jit
def rotation(channels, steps):
    """Factors for each channel and for its partner, which turn by `steps`, a scalar or (T, 1).

    A frequency is a 64-bit fraction of a turn. Whole turns overflow out of its product with the
    steps, so an angle is as exact at position 10⁹ as at position 1.
    """
    own, partner = (), ()
    for slab in tl.static_range(len(channels.SLABS)):
        channel = _channel(channels, slab)[None, :]
        plane = channel % channels.PLANES
        turns = tl.load(channels.inv_freq + plane, channel < 2 * channels.PLANES, 0.0)
        turns = turns.to(tl.float64) * tl.full((), TURNS_PER_RADIAN, tl.float64)
        fraction = ((turns - tl.floor(turns)) * 2.0**62).to(tl.int64) << 2
        phase = fraction * steps
        sine = _sine((phase >> 32).to(tl.int32))
        cosine = _sine(((phase + 2**62) >> 32).to(tl.int32))
        own += (tl.where(phase == 0, 1.0, cosine),)
        partner += (tl.where(channel < channels.PLANES, -sine, sine),)
    return own, partner


@triton.jit
def load_turned(channels, rows, turn):
    """The tile at these `addresses`, after a `rotation`."""
    own, partners = load(channels, rows), load(channels, rows, True)
    tile = ()
    for slab in tl.static_range(len(own)):
        exact = own[slab] * turn[0][slab] + partners[slab] * turn[1][slab]
        tile += (exact.to(own[slab].dtype),)
    return tile
