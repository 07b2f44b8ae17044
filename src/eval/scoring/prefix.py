"""A KV cache of a prefix that is prefilled once and shared by many continuations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from eval.scoring.reading import right_padded
from tam.hosts.caches import CACHE


class Prefix(DynamicCache):
    """A read-only KV cache, which any number of batches of any size can continue from.

    Only the layer that is running holds a copy for each row.
    """

    frozen = False
    owners: Tensor | None = None  # if there are several texts: the one that each row follows

    @staticmethod
    def of(model: PreTrainedModel, *texts: Sequence[int]) -> "Prefix":
        """Prefill texts of equal length. Texts that start alike share that part of the work."""
        prefix, length = Prefix(), len(texts[0])

        def starts(cut: int) -> list[tuple[int, ...]]:
            return list(dict.fromkeys(tuple(text[:cut]) for text in texts))

        def read(rows: Sequence[Sequence[int]]) -> None:
            if rows[0]:
                model.base_model(input_ids=right_padded(rows, model.device), **{CACHE: prefix})

        saved = [cut * (len(texts) - len(starts(cut))) for cut in range(length + 1)]
        read(shared := starts(cut := saved.index(max(saved))))
        if cut:
            rows = [shared.index(tuple(text[:cut])) for text in texts]
            prefix.reorder_cache(torch.tensor(rows, device=model.device))
        read([text[cut:] for text in texts])
        prefix.frozen = True
        return prefix

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        if not self.frozen:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        if not self.get_seq_length(layer_idx):
            return keys, values
        layer = self.layers[layer_idx]
        rows = slice(None) if self.owners is None else self.owners[: len(keys)]
        return tuple(
            torch.cat([old[rows].expand(len(new), -1, -1, -1), new], dim=2)
            for old, new in ((layer.keys, keys), (layer.values, values))
        )
