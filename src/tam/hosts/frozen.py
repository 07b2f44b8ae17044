"""The keys and values of one long text, against which short passages are read with gradients.

Keys are kept at their geared positions. A passage then copies and turns only its own collar, and
reads the rest where it lies. A transformers cache would be copied whole in every layer, and
autograd would keep each copy.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tam.attention.gear import to_gear
from tam.attention.problem import Distant, Problem, Stored


@dataclass(frozen=True)
class FrozenText:
    """Pass it to a model whose every layer has a torus, as `tam_frozen`, with no cache.

    Attributes:
        capacity: The text's length.
        start: The position of the passage's first token. It sees the text before that.
        keep: The passage is the text's own next piece, so store its keys and values.
    """

    capacity: int
    start: int = 0
    keep: bool = False
    layers: dict[int, Tensor] = field(default_factory=dict)  # keys and values, stacked

    def at(self, start: int, keep: bool = False) -> "FrozenText":
        return replace(self, start=start, keep=keep)

    def keys(self, layer: int) -> Tensor:
        """(Hkv, N, E), of the batch's first text."""
        return self.layers[layer][0, 0].flatten(0, 2)


@dataclass(frozen=True)
class FrozenLayer:
    """One layer's `Past`. A passage has no padding, and so no mask. A window sees nothing far."""

    text: FrozenText
    layer: int

    @property
    def length(self) -> int:
        return self.text.start

    def join(self, problem: Problem) -> Problem:
        text, start, ring = self.text, self.text.start, problem.ring
        k, v = problem.k, problem.v

        def geared(keys: Tensor, first: int, back: bool = False) -> Tensor:
            if problem.inv_freq is None:
                return keys
            positions = torch.arange(first, first + keys.shape[-2])
            return to_gear(keys, positions, ring.gear, problem.inv_freq, back=back)

        if self.layer not in text.layers:
            text.layers[self.layer] = k.new_empty(2, *k.shape[:-2], text.capacity, k.shape[-1])
        stored = text.layers[self.layer]
        if text.keep:
            stored[..., start : start + problem.n_keys, :] = torch.stack([geared(k, start), v])
        edge = max(0, start - (ring.collar if ring.horizon is None else ring.horizon))
        collar_k, collar_v = stored[..., edge:start, :]
        anchors, far = (Stored(*stored[..., :stop, :]) for stop in (min(edge, ring.anchors), edge))
        return replace(
            problem,
            k=torch.cat([geared(collar_k, edge, back=True), k], dim=-2),
            v=torch.cat([collar_v, v], dim=-2),
            distant=Distant(torch.tensor([edge]), anchors, far) if ring.horizon is None else None,
        )
