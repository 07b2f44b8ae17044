"""Block-sparse attention: each query reads its local window, the sinks, and its top-k blocks.

    blocks = selector.choose(...)             once for each pass, in the layer that `votes`
    near = merged(window, sinks)              in every head
    far = attention over the blocks           in the heads that read far
    out = calibration.merge(near, far)

The window keeps its true offsets. The sinks all appear just behind it, at offset `collar`. Every
key of a chosen block appears at one short offset, `offset_of(config)`: a model attends most, and
copies best, at short offsets, and a key already carries the order of its neighbours. That would
mislead a token for which no block is relevant, so with `sector_gate` a block's attention weights
are scaled by the square root of its share of the selector's vote.

Rotations, masks and block indices are the same in every layer, so `_Layout` builds them once for
each pass. For one generated token, nothing here waits for the GPU.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tam.attention.backends import kernel
from tam.attention.backends.dispatch import score
from tam.attention.config import DEFAULT_PERIOD, TorusConfig
from tam.attention.geometry.stretches import Stretch
from tam.attention.long.blocks import Unquantised, rounded
from tam.attention.long.cache import Context
from tam.attention.long.calibration import Calibration, Heads, centred, recomputed
from tam.attention.long.selector import NO_BLOCK, BlockSelector, Chosen, TokenIndex, TopK
from tam.attention.merge import Attended, end_to_end, merged
from tam.attention.options import Options, Shared
from tam.attention.ring.platters import Platters
from tam.attention.rotary import Rotation, in_float64
from tam.support.devices import upload
from tam.support.errors import TamError

T = TypeVar("T")
Choose = Callable[[int], Chosen]  # from Nq to the blocks of the last Nq tokens
SHARE_POWER = 0.5  # more is better for plain text, and less for questions
TILE = {"cpu": 64, "cuda": 512}  # queries per kernel call. They share one set of blocks and a mask


def gap_of(config: TorusConfig) -> int:
    """Return how far back a key must be to be read in a block.

    This can be less than the window. A key between the two is then seen in both ways, since a
    question about it would otherwise get only wrong blocks.
    """
    wanted = config.sector_gap or (config.period or DEFAULT_PERIOD) // 4
    return min(config.collar or 0, max(wanted, 2 * config.sector_size))


def offset_of(config: TorusConfig) -> int:
    """Return the offset at which chosen keys appear."""
    if config.sector_offset is not None:
        return config.sector_offset
    return min((config.collar or 0) // 8, (config.period or DEFAULT_PERIOD) // 32)


def _top_k(config: TorusConfig) -> TopK:
    return TopK(config.sectors, config.sector_size, gap_of(config), config.sector_gate)


def _once(shared: Shared, key: Hashable, build: Callable[[], T]) -> T:
    if key not in shared:
        shared[key] = build()
    return shared[key]


@torch.compiler.disable
def index_tokens(
    selector: BlockSelector,
    v: Tensor,
    config: TorusConfig,
    options: Options,
    context: Context,
    shared: Shared,
) -> None:
    """Index a call's tokens, and offer the selector's choice to this layer and the later ones."""
    index, top = context.token_index or TokenIndex(), _top_k(config)
    index.append(selector(v))
    shared[top] = cache(partial(selector.choose, index, context.starts, options.mask, top))


@torch.compiler.disable
def attend(
    q: Tensor,
    calibration: Calibration,
    config: TorusConfig,
    options: Options,
    context: Context,
    shared: Shared,
) -> Tensor:
    """Return the output (B, H, Nq, E) of the queries of the context's last Nq tokens."""
    if (top := _top_k(config)) not in shared:
        raise TamError("No layer has chosen sectors. Give the first that has them votes: true.")
    # Gradient checkpointing repeats this call after a later layer may have voted too.
    choose = _once(shared, calibration, lambda: shared[top])
    alike = (config.collar, offset_of(config), config.anchors, id(options.inv_freq), context.edge)
    key = (choose, *alike, q.shape, q.device, q.dtype)
    layout = _once(shared, key, lambda: _Layout(q, choose, config, options, context))
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    attend_to = partial(
        kernel.attend,
        scale=scale,
        cap=options.cap,
        dropout=options.dropout,
        fused=config.backend != "chunked",
    )

    def by_kv_head(x: Tensor) -> Tensor:
        return x.unflatten(1, (context.k.shape[1], -1))  # (B, Hkv, R, Nq, E)

    if q.shape[2] == 1:  # a single query sees all of the last keys
        k, v = (x[:, :, -layout.collar :] for x in (context.k, context.v))
        near = attend_to(by_kv_head(q), k, v, layout.window_bias)
    else:
        x = Platters.of(q, context.k, context.v, config, options._replace(mask=layout.mask))
        out, lse = score(Stretch.window(replace(x, inv_freq=None), context.firsts), config.backend)
        near = Attended(out[:, :, 0], lse[:, :, 0])
    if (sinks := context.all_sinks(config, layout.inv_freq)) is not None:
        sink_q = by_kv_head(layout.to_sinks(q).to(q.dtype))
        near = merged([near, attend_to(sink_q, sinks[0], sinks[1], layout.sink_bias)])

    heads = calibration.far_heads(q) if context.far_heads is None else context.far_heads
    if not layout.tiles or (isinstance(heads, Tensor) and not len(heads)):
        return near.out.flatten(1, 2).to(q.dtype)
    unrotated = layout.unrotate(q)
    far_q = by_kv_head(layout.to_blocks(calibration(unrotated)))[:, heads]

    def attend_to_blocks() -> Attended:
        blocks, parts = _read_blocks(context, layout, heads, far_q.dtype), []
        for rows, places, bias in layout.tiles:
            own = blocks if places is None else (x.index_select(1, places) for x in blocks)
            k, v = (x.view(len(x), len(q), -1, x.shape[-1]).transpose(0, 1) for x in own)
            tile_q = far_q[..., rows, :]
            if tile_q.requires_grad and options.cap is None:
                k, taken = centred(tile_q, k[:, :, None], scale)
                out, lse = attend_to(tile_q, k[:, :, 0], v, bias)
                parts.append(Attended(out, lse + taken))
            else:
                parts.append(attend_to(tile_q, k, v, bias))
        return end_to_end(parts)

    far = recomputed(attend_to_blocks, far_q)
    return calibration.merge(near, far, heads, unrotated).flatten(1, 2).to(q.dtype)


def _read_blocks(
    context: Context, layout: "_Layout", heads: Heads, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """Return the keys and values (heads, slots, size, E) of all the blocks that a call reads.

    They come from the cache if it has them. Others are quantised now, so that a model computes the
    same with and without a cache.
    """
    store, slots, size = context.blocks, layout.slots, layout.size
    end = max(context.firsts) + context.k.shape[2]
    if store is not None and max(store.counts) == end // size:
        return store.read(slots, heads, dtype)
    recent = Unquantised(context.k, context.v, context.firsts, layout.inv_freq)
    if store is None or not store.counts[0]:
        return tuple(x.to(dtype).contiguous() for x in rounded(*recent.blocks(slots, heads, size)))
    is_stored = slots < store.counts[0]  # training continues a single text from its middle
    order = (~is_stored).byte().argsort(stable=True).argsort()
    stored = store.read(slots[is_stored], heads, dtype)
    new = rounded(*recent.blocks(slots[~is_stored], heads, size))
    return tuple(torch.cat(x, 1).index_select(1, order) for x in zip(stored, new, strict=True))


class _Tile(NamedTuple):
    """Some consecutive queries, and the U blocks in each row that any of them chose."""

    rows: slice
    places: Tensor | None  # (B · U,): where those are in `_Layout.slots`. None: all, in order
    bias: kernel.BuildBias  # hides from each query the blocks that it did not choose


class _Layout:
    """What all layers of one pass have in common: rotations, masks and the blocks to read.

    Attributes:
        unrotate: Takes the rotary position off the queries.
        to_blocks: Rotates unrotated queries to position `offset_of(config)`. The blocks' keys are
            stored at position 0, so they then appear at that offset.
        to_sinks: Rotates the model's queries to position `collar`. The sinks are stored at 0 too.
        slots: The blocks that any query reads, numbered as in `blocks.py`.
    """

    def __init__(
        self, q: Tensor, choose: Choose, config: TorusConfig, options: Options, context: Context
    ) -> None:
        n_queries, end, device = q.shape[2], context.edge + context.k.shape[2], q.device
        self.collar, self.size, self.anchors = (
            config.collar or 0,
            config.sector_size,
            config.anchors,
        )
        self.gap, self.dtype = gap_of(config), torch.promote_types(q.dtype, torch.float32)
        self.mask = None if options.mask is None else options.mask[:, -n_queries:]
        self.starts = upload(torch.tensor(context.starts), device)[:, None]
        columns = torch.arange(end - n_queries, end, device=device)[None]
        self.i = columns - self.starts  # (B or 1, Nq): the queries' positions

        inv_freq = options.inv_freq
        self.inv_freq = None if inv_freq is None else in_float64(inv_freq, device)
        ids = columns if options.position_ids is None else options.position_ids[:, -n_queries:]
        self.unrotate = self._rotation(-ids, q)
        self.to_blocks = self._rotation(ids - self.i + offset_of(config), q)
        self.to_sinks = self._rotation(self.collar - self.i, q)

        self.window_bias = self.sink_bias = None
        if self.mask is not None:
            visible = self.mask[..., -min(self.collar, context.k.shape[2]) :]
            self.window_bias = cache(partial(kernel.Bias.hiding, visible, self.dtype))
        if self.mask is not None or end - n_queries < self.collar + self.anchors - 1:
            j = torch.arange(self.anchors, device=device)[None]
            is_beyond = j <= self.i[..., None] - self.collar
            self.sink_bias = cache(partial(self._bias, slice(None), j, is_beyond))

        self.tiles: list[_Tile] = []
        if end - min(context.starts) > self.gap:  # or no block is far enough back
            self._plan_tiles(choose(n_queries), device)

    def _rotation(self, steps: Tensor, q: Tensor) -> Callable[[Tensor], Tensor]:
        if self.inv_freq is None:
            return partial(Tensor.to, dtype=self.dtype)
        return Rotation(steps.to(self.inv_freq.device)[:, None, :, None] * self.inv_freq, q)

    def _plan_tiles(self, chosen: Chosen, device: torch.device) -> None:
        batch, n_queries, _ = chosen.blocks.shape

        def slots_of(blocks: Tensor) -> Tensor:
            rows = torch.arange(batch, device=blocks.device)[:, None]
            return (blocks.clamp(min=0) * batch + rows).flatten()

        on_device = chosen.to(device)
        if n_queries == 1:
            self.slots = slots_of(blocks := on_device.blocks[:, 0])
            bias: kernel.BuildBias = cache(
                partial(self._block_bias, slice(None), on_device, blocks)
            )
            self.tiles.append(_Tile(slice(None), None, bias))
            return
        size, on_cpu = TILE.get(device.type, TILE["cpu"]), chosen.blocks.cpu()
        tiles = [slice(start, start + size) for start in range(0, n_queries, size)]
        unions = [
            pad_sequence([row.unique() for row in on_cpu[:, rows]], True, NO_BLOCK)
            for rows in tiles
        ]
        slots, places = torch.cat([*map(slots_of, unions)]).unique(return_inverse=True)
        self.slots = upload(slots, device)
        places = upload(places, device).split([blocks.numel() for blocks in unions])
        for rows, blocks, own in zip(tiles, unions, places, strict=True):
            # These are built anew in each layer, since all of them together could be very large.
            bias = partial(self._block_bias, rows, on_device, upload(blocks, device))
            self.tiles.append(_Tile(rows, own, bias))

    def _block_bias(self, rows: slice, chosen: Chosen, blocks: Tensor) -> kernel.Bias:
        """Show each query the blocks that it chose, without their sinks and their latest keys."""
        j = blocks[..., None] * self.size + torch.arange(self.size, device=blocks.device)
        is_chosen = chosen.blocks[:, rows, :, None] == blocks[:, None, None]  # (B, T, k, U)
        is_far = j[:, None] <= self.i[:, rows, None, None] - self.gap
        visible = is_chosen.any(2)[..., None] & is_far & (j >= self.anchors)[:, None]
        values, blind = self._bias(rows, j.flatten(1), visible.flatten(2))
        shifts = SHARE_POWER * (is_chosen * chosen.log_shares[:, rows, :, None]).sum(2)
        values = values.unflatten(-1, (-1, self.size)) + shifts[:, None, ..., None].to(values)
        return kernel.Bias(values.flatten(-2), blind)

    def _bias(self, rows: slice, j: Tensor, visible: Tensor) -> kernel.Bias:
        """Hide the keys at positions `j` (B or 1, K) that are not `visible`, or are masked."""
        if self.mask is not None:
            columns = (j + self.starts).clamp(0, self.mask.shape[-1] - 1)
            visible = visible & self.mask[:, rows].take_along_dim(columns[:, None], dim=-1)
        return kernel.Bias.hiding(visible, self.dtype)
