"""`Torus`, the module that sits between an attention layer's projections."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from tam.attention.backends.dispatch import attend_whole
from tam.attention.config import TorusConfig, check_bidirectional, platter_width
from tam.attention.long import sparse
from tam.attention.long.cache import Context, Past
from tam.attention.long.calibration import Calibration
from tam.attention.long.grouped import Grouped, by_position
from tam.attention.long.selector import BlockSelector
from tam.attention.options import Options, Shared
from tam.attention.registry import require_features
from tam.attention.ring.mixing import Gate, build_fusion
from tam.attention.ring.platters import Platters, stack, twist_angles, unstack, weights_by_head
from tam.attention.scales import HeadScales
from tam.attention.weights import edited, with_weights
from tam.support.errors import TamError


class Torus(nn.Module):
    """It holds a layer's own parameters, and computes the attention that its settings describe.

    Args:
        config: The settings, with none left as None.
        width: The width of a platter.
        frequencies: The rotary frequencies, from which the twist is derived.
        heads: The numbers of query heads and of KV heads.

    Attributes:
        voter: The block selector, in a layer that `votes`.
        weights_hook: If set, it is given the weights (B, G, D, R, Nq, D, Nk) after the softmax, and
            its result is used in their place. They are all held at once, so keep inputs short.
    """

    def __init__(
        self, config: TorusConfig, width: int, frequencies: Tensor, heads: tuple[int, int] = (1, 1)
    ) -> None:
        super().__init__()
        self.config = config
        self.twist = twist_angles(config, frequencies)
        self.fusion = build_fusion(config, width)
        self.calibration = (
            Calibration(*heads, width, config.sector_gate) if config.calibrated else None
        )
        self.voter = BlockSelector(heads[1] * width) if config.votes else None
        self.gate = Gate(heads[0]) if config.gate else None
        self.scales = HeadScales(config.head_scales) if config.head_scales else nn.Identity()
        self.weights_hook: Callable[[Tensor], Tensor] | None = None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: Options | None = None,
        *,
        past: Past | None = None,
        shared: Shared | None = None,
        return_attention: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output (B, H, Nq, E) and, on request, the weights (B, H, Nq, Nk).

        q is (B, H, Nq, E), and k and v are (B, Hkv, Nk, E). With a `past`, they are the new tokens'
        alone, and the mask covers the earlier tokens too.
        """
        config, shared = self.config, {} if shared is None else shared
        wants_weights = return_attention or self.weights_hook is not None
        if past is not None and wants_weights:
            raise TamError("The bounded cache gives no attention weights. Read without it.")
        n_cached = 0 if past is None else past.length
        q, k, v, options = checked(q, k, v, config, options or Options(), n_cached)

        out = weights = None
        with torch.autocast(q.device.type, enabled=False):
            if past is None:
                context = uncached(k, v, config, options, shared)
            else:
                context = past.extend(k, v, config, options, self.calibration)
            if self.voter is not None:
                sparse.index_tokens(self.voter, v, config, options, context, shared)
            if config.sectors and q.numel():
                out = self._block_sparse(q, options, context, shared, wants_weights)
        if out is None:
            out, weights = self._on_the_ring(q, options, context, return_attention)
        if self.calibration is not None and torch.is_grad_enabled():
            # DDP waits for a gradient of every parameter, and some of these may have had no part.
            nothing = 0 * torch.stack([x.flatten()[0] for x in self.parameters()]).sum()
            out = out + nothing.to(out.dtype)
        return self.scales(out), weights if return_attention else None

    def _block_sparse(
        self, q: Tensor, options: Options, context: Context, shared: Shared, wants_weights: bool
    ) -> Tensor | None:
        """Attend with sectors. Returns None if all queries are within `exact_length`."""
        config, calibration, n_queries = self.config, self.calibration, q.shape[2]
        n_early = context.n_early(n_queries, config.exact_length)
        if min(n_early) == n_queries or calibration is None:
            return None
        if wants_weights:
            raise TamError(
                f"A layer with sectors gives attention weights for {config.exact_length} tokens "
                "at most. For longer inputs, ask for none."
            )

        def early(stop: int) -> Tensor:
            x = Platters.of(q, context.k, context.v, config, options)
            return Grouped(config, options, context).attend_early(x, stop).flatten(1, 3)

        def late(start: int) -> Tensor:
            return sparse.attend(q[:, :, start:], calibration, config, options, context, shared)

        return by_position(n_early, n_queries, early, late) if max(n_early) else late(0)

    def _on_the_ring(
        self, q: Tensor, options: Options, context: Context, return_attention: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Attend on the stacked ring, at true or grouped positions, and then fuse and gate."""
        config, gate, fusion = self.config, self.gate, self.fusion
        x = Platters.of(q, context.k, context.v, config, options, self.twist)
        grouped = Grouped(config, options, context, self.calibration)
        if self.weights_hook is not None:
            if gate is None:
                out, weights = edited(x, grouped, self.weights_hook)
                out = fusion(out)
            else:
                weigh = partial(edited, attention=grouped)
                out, weights = gate.edited(x, weigh, fusion, self.weights_hook)
            return unstack(out, config), weights_by_head(weights, config)
        if return_attention:
            by_head = partial(weights_by_head, config=config)
            weigh = partial(with_weights, attention=grouped, reduce=by_head)
            out, weights = weigh(x) if gate is None else gate.with_weights(x, weigh, fusion)
            return unstack(fusion(out) if gate is None else out, config), weights

        is_long = config.counts_from_start and q.numel()
        attend = grouped if is_long else partial(attend_whole, backend=config.backend)
        if gate is None:
            return unstack(fusion(attend(x)), config), None
        return unstack(
            gate(x, attend, fusion, may_skip=not (is_long and context.edge)), config
        ), None

    def extra_repr(self) -> str:
        return repr(self.config)


def uncached(
    k: Tensor, v: Tensor, config: TorusConfig, options: Options, shared: Shared
) -> Context:
    """Return the context of a call that is given all its keys. The mask shows any left padding."""
    if options.mask is None or not options.mask.numel() or not config.counts_from_start:
        return Context(k, v, [0])
    if "starts" not in shared:
        starts = options.mask.any(1).byte().argmax(-1).tolist()
        shared["starts"] = starts[:1] if len(set(starts)) == 1 else starts
    return Context(k, v, shared["starts"])


def checked(
    q: Tensor, k: Tensor, v: Tensor, config: TorusConfig, options: Options, n_cached: int = 0
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """Check a call's inputs. Returns them in one dtype, and with one platter in each head."""
    _check_shapes(q, k, v)
    if not options.causal:
        check_bidirectional(config)
    if options.cap is not None or options.dropout:
        require_features(config.backend, options.cap is not None, options.dropout > 0)
    kv_heads, width = k.shape[1], q.shape[-1]
    if config.depth > 1:
        width = platter_width(config, kv_heads, width)
    if config.layout == "channels":
        q, k, v = (stack(x, config, kv_heads).flatten(1, 3) for x in (q, k, v))
    if options.inv_freq is not None:
        inv_freq = torch.as_tensor(options.inv_freq)
        if inv_freq.ndim != 1 or 2 * len(inv_freq) > width:
            raise TamError(
                f"inv_freq of shape {tuple(inv_freq.shape)} does not fit platters of {width} "
                f"channels. Pass a vector of at most {width // 2} frequencies."
            )
        options = replace(
            options, inv_freq=inv_freq.detach() if inv_freq.requires_grad else inv_freq
        )
    if options.mask is not None:
        options = replace(options, mask=_token_mask(options.mask, q, n_cached + k.shape[2]))
    # Under autocast, rotary positions can leave q and k in float32 while v is half.
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype), options


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    fits = (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    )
    if not fits:
        raise TamError(
            "q must be (B, H, Nq, E), and k and v (B, Hkv, Nk, E) with Hkv dividing H; got "
            f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    if q.shape[2] > k.shape[2]:
        raise TamError(
            f"Queries are the last positions among the keys, so {q.shape[2]} queries need at "
            f"least as many keys, not {k.shape[2]}."
        )


def _token_mask(mask: Tensor, q: Tensor, n_keys: int) -> Tensor:
    """Return the mask as a view (B or 1, Nq, Nk)."""
    if mask.dtype != torch.bool:
        raise TamError(f"mask must be boolean (True means visible), not {mask.dtype}.")
    full = (q.shape[0], 1, q.shape[2], n_keys)
    shape = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if mask.ndim > 4 or any(n not in (1, want) for n, want in zip(shape, full, strict=True)):
        raise TamError(
            f"mask of shape {tuple(mask.shape)} does not broadcast to (B, 1, Nq, Nk) = {full}. "
            "For padding of shape (B, Nk), pass mask[:, None, None, :]."
        )
    return mask.view(shape)[:, 0].expand(-1, *full[2:])
