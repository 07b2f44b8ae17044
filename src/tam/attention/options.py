"""What one call of the attention takes besides its queries, keys and values."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

# One forward pass through a model hands the same dictionary to all its layers. They keep in it what
# is the same for all of them, such as the chosen blocks and their masks, so that it is built once.
Shared = dict[Any, Any]


@dataclass(frozen=True)  # torch 2.11 empties a changed NamedTuple that crosses a graph break
class Options:
    """The arguments that come from the model around a layer, and not from its `TorusConfig`.

    Attributes:
        causal: Hide the keys that come after the query.
        mask: True where a key is visible. It broadcasts to (B, 1, Nq, Nk), where Nk counts cached
            keys too. `torus.checked` reshapes it to (B or 1, Nq, Nk).
        scale: The factor on q · k. None means one over the square root of a platter's width.
        inv_freq: The frequencies (r,) by which q and k were rotated. None means no rotary
            positions, and then a key cannot be moved to another offset.
        position_ids: The positions (B or 1, Nq) by which the queries were rotated. None means that
            they count all tokens, padding included.
        dropout: The dropout rate on the attention weights.
        cap: A soft bound on the scores, as in Gemma 2.
    """

    causal: bool = True
    mask: Tensor | None = None
    scale: float | None = None
    inv_freq: Tensor | None = None
    position_ids: Tensor | None = None
    dropout: float = 0.0
    cap: float | None = None
