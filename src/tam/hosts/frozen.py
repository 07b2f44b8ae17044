"""The keys and values of one long text, against which short passages are read with gradients.

Keys are kept at their geared positions. A passage then copies and turns only its own collar, and
reads the rest where it lies. A transformers cache would be copied whole in every layer, and
autograd would keep each copy.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tam.attention.config import TorusConfig
from tam.attention.gear import to_gear
from tam.attention.positions import in_float64
from tam.attention.problem import Distant


@dataclass(frozen=True)
class FrozenText:
    """Pass it to a model whose every layer is converted, as `tam_frozen`, with no cache.

    Attributes:
        capacity: The text's length.
        start: The position of the passage's first token. It sees the text before that.
        keep: The passage is the text's own next piece, so store its keys and values.
    """

    capacity: int
    start: int = 0
    keep: bool = False
    layers: dict[int, Distant] = field(default_factory=dict)

    def at(self, start: int, keep: bool = False) -> "FrozenText":
        return replace(self, start=start, keep=keep)

    def join(
        self, layer: int, k: Tensor, v: Tensor, config: TorusConfig, inv_freq: Tensor
    ) -> tuple[Tensor, Tensor, Distant]:
        """The passage's keys and values (B, Hkv, N, E) after those of its collar, and the rest."""
        if layer not in self.layers:
            shape = (*k.shape[:2], self.capacity, k.shape[3])
            self.layers[layer] = Distant(k.new_empty(shape), v.new_empty(shape))
        stored, inv_freq = self.layers[layer], in_float64(inv_freq, k.device)
        edge, start = max(0, self.start - (config.collar or 0)), self.start
        if self.keep:
            stop = start + k.shape[2]
            stored.k[:, :, start:stop] = to_gear(
                k, torch.arange(start, stop), config.gear, inv_freq
            )
            stored.v[:, :, start:stop] = v
        collar = to_gear(
            stored.k[:, :, edge:start], torch.arange(edge, start), config.gear, inv_freq, back=True
        )
        return (
            torch.cat([collar, k], dim=2),
            torch.cat([stored.v[:, :, edge:start], v], dim=2),
            Distant(stored.k[:, :, :edge], stored.v[:, :, :edge]),
        )
