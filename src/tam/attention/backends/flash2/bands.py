"""Attention over bands of offsets, as FlashAttention-2 calls.

Within a band of offsets the penalty is linear, which is an ALiBi slope, and the lap is constant.
Each platter of keys is a KV head with its own copy of the group's queries. Bands and key platters
are then merged by log-sum-exp (LSE), and the constant part of the penalty is added there.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tam.attention.backends.flash2 import mask as masking
from tam.attention.backends.lse import carrying, for_backward, merge, merge_two
from tam.attention.geometry.stretches import Stretch
from tam.attention.merge import NO_KEYS, Attended
from tam.attention.ring.laps import Band
from tam.support.errors import TamError
from tam.support.internals import flash


class BandCall(NamedTuple):
    rows: slice
    keys: slice
    shift: int
    bias: Tensor  # (D, D·R), by key platter and query: what the kernel's own slope leaves out
    options: flash.Options


def over(stretch: Stretch, calls: Iterable[BandCall]) -> Attended:
    width = stretch.q.shape[-1]
    if width > flash.MAX_WIDTH or stretch.scale <= 0:
        raise TamError(
            f"backend 'flash2' needs a positive scale and platters of at most 256 channels, not "
            f"{stretch.scale} and {width}. Use backend 'sdpa'."
        )
    q = stretch.queries_by_key_platter().movedim(-2, 1).flatten(2, 5)  # (B, Nq, G·D·D·R, W)
    k, v = (x.movedim(-2, 1).flatten(2, 4) for x in (stretch.k, stretch.v))  # (B, Nk, G·D, W)
    if stretch.mask is not None:
        extras = masking.channels(stretch, room=flash.MAX_WIDTH - width)
        q, k = (
            torch.cat([x, extra[:, :, None].expand(*x.shape[:3], -1)], dim=-1)
            for x, extra in zip((q, k), extras, strict=True)
        )
    padded = q.shape[-1] + -q.shape[-1] % 8
    q, k, v = (
        x if x.shape[-1] == padded else F.pad(x, (0, padded - x.shape[-1])) for x in (q, k, v)
    )
    out, lse = (
        x.unflatten(3, stretch.q.shape[2:4]) for x in _Merged.apply(q, k, v, stretch, calls)
    )
    return Attended(out[..., :width].movedim(1, -2), lse.movedim(1, -1).clamp(min=NO_KEYS))


def calls_for(stretch: Stretch, bands: Iterable[Band]) -> Iterator[BandCall]:
    n_q, n_k = stretch.n_queries, stretch.n_keys
    per_step = stretch.strength / stretch.ring.period
    by_platter = stretch.platter_bias().repeat_interleave(stretch.q.shape[3], dim=1)
    heads = stretch.q.shape[1:4].numel() * stretch.depth
    for first, last, shift, distance, slope in bands:
        # The kernel's diagonal joins its last query and last key. Trim both to lay it on the end
        # of the band nearer to offset 0, and to leave no query without a key.
        if first >= 0:
            rows = slice(max(0, first - (n_k - n_q)), n_q)
            keys = slice(max(0, n_k - n_q - last), n_k - first)
        else:
            rows, keys = slice(0, n_q + last), slice(n_k - n_q - last, n_k)
            distance, slope = distance + slope * (last - first), -slope
        slopes = by_platter.new_full((heads,), per_step * slope) if per_step else None
        reach = last - first
        if slopes is not None:
            # A window as long as the keys selects the causal kernel, whose LSE is offset by ALiBi.
            reach = min(reach, keys.stop - keys.start - 1)
        window = (reach, 0) if first >= 0 else (0, reach)
        options = flash.Options(stretch.scale, stretch.dropout, *window, slopes)
        yield BandCall(rows, keys, shift, by_platter - per_step * distance, options)


def bands_of(stretch: Stretch) -> list[Band]:
    """Bands that do not straddle offset 0. With no penalty, the ring's corners do not matter."""
    if stretch.strength or not stretch.ring.causal:
        return list(
            stretch.ring.bands(stretch.n_queries, min(stretch.n_keys, stretch.furthest + 1))
        )
    spans = (span for span in stretch.spans() if span.first < stretch.n_keys)
    return [Band(first, min(last, stretch.n_keys - 1), shift, 0, 0) for first, last, shift in spans]


class _Merged(torch.autograd.Function):
    """The kernel's LSE has no gradient. Its backward, given the merged output and the merged LSE
    in place of its own, yields one band's share of the true gradients."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, stretch: Stretch, calls: Iterable[BandCall]
    ) -> tuple[Tensor, Tensor]:
        groups, depth, _ = stretch.q.shape[1:4]
        shape = (*q.shape[:2], groups, q.shape[2] // (groups * depth))  # (B, Nq, G, D·R)
        out = q.new_zeros(*shape, q.shape[-1], dtype=torch.float32)
        lse = out.new_full(shape, -torch.inf)
        ctx.stretch, ctx.calls = replace(stretch, q=q[:0], k=k[:0], v=v[:0], mask=None), []
        ctx.set_materialize_grads(False)
        for call in calls:
            rows, keys = call.rows, call.keys
            part, part_lse, rng_state = flash.forward(
                stretch.advance(q[:, rows], call.shift), k[:, keys], v[:, keys], call.options
            )
            part_lse = part_lse.mT.unflatten(2, (groups, depth, -1)) + call.bias
            if stretch.mask is not None:
                part_lse = part_lse.masked_fill(part_lse < masking.BURIED / 2, -torch.inf)
            band = merge(part.unflatten(2, (groups, depth, -1)), part_lse, dim=3)
            if ctx.calls:
                band = merge_two((out[:, rows], lse[:, rows]), band)
            out[:, rows], lse[:, rows] = band
            ctx.calls.append((call, rng_state))
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        if lse_grad is not None:
            out = carrying(out, grad, lse_grad)
        depth = k.shape[2] // out.shape[2]
        grad, out = (x.repeat_interleave(depth, dim=2).flatten(2, 3) for x in (grad, out))
        lse = for_backward(lse)[:, :, :, None]
        dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
        for (rows, keys, shift, bias, options), rng_state in ctx.calls:
            part_dq, part_dk, part_dv = flash.backward(
                grad[:, rows], ctx.stretch.advance(q[:, rows], shift), k[:, keys], v[:, keys],
                out[:, rows], (lse[:, rows] - bias).flatten(2).mT, rng_state, options,
            )  # fmt: skip
            dq[:, rows] += ctx.stretch.advance(part_dq, -shift)
            dk[:, keys] += part_dk
            dv[:, keys] += part_dv
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None
