"""The bounded cache as a transformers `Cache`, which a converted model uses without being asked.

A cache that the caller supplies, or names with `cache_implementation`, is used as it is.
"""

from dataclasses import fields
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from tam.attention.cache import KVCache, is_worth_bounding
from tam.attention.modules import Torus
from tam.support.errors import TamError
from tam.support.internals.transformers import choose_generation_cache

# The KV cache's name in calls and outputs, which transformers changed within our range.
CACHE = (
    "cache" if "cache" in {f.name for f in fields(CausalLMOutputWithPast)} else "past_key_values"
)


class BoundedLayer(CacheLayerMixin):
    """Stands for a `KVCache`. The layer's torus fills that itself, so `update` only passes on."""

    is_sliding, is_croppable, is_initialized = False, True, True

    def __init__(self, torus: Torus, record_past: bool) -> None:
        self.config, self.store = torus.config, KVCache(torus.config)
        self.record_past = record_past

    @property
    def record_past(self) -> bool:
        return self.store.keeps_all

    @record_past.setter
    def record_past(self, value: bool) -> None:
        self.store.keeps_all = value

    @property
    def keys(self) -> NoReturn:
        raise TamError(
            "The bounded cache has no single tensor of keys or values, and cannot be offloaded. "
            "Give the model a DynamicCache."
        )

    values = keys

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The store takes its shapes from the first keys."""

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v

    def get_seq_length(self) -> int:
        return self.store.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise TamError(
                f"crop takes minus the number of tokens to drop, not {tokens_to_remove}."
            )
        self.store.crop(-int(tokens_to_remove))

    def reset(self) -> None:
        self.store = KVCache(self.config)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.store.select(beam_idx)

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.store.select(torch.arange(self.store.batch_size).repeat_interleave(repeats))


class BoundedCache(DynamicCache):
    """Each layer is the host's usual one, until a torus finds it empty and has use for a bound."""

    record_past = False

    def store_for(self, layer: int, torus: Torus, may_bound: bool) -> KVCache | None:
        present = self.layers[layer]
        unused = type(present) is DynamicLayer and not present.get_seq_length()
        if unused and may_bound and is_worth_bounding(torus.config):
            present = self.layers[layer] = BoundedLayer(torus, self.record_past)
        return present.store if isinstance(present, BoundedLayer) else None

    def activate_past_recording(self, **options: Any) -> None:
        """Let no key go until the next `crop`, so that it can undo all that is read till then."""
        self.record_past = True
        for layer in self.layers:
            if hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording(**options)


def cache_bytes(cache: Cache) -> int:
    """As allocated."""
    total = 0
    for layer in cache.layers:
        if isinstance(layer, BoundedLayer):
            total += layer.store.nbytes
        elif layer.is_initialized:
            total += sum(x.untyped_storage().nbytes() for x in (layer.keys, layer.values))
    return total


def bound_by_default(model: PreTrainedModel) -> None:
    """Wherever the model would make a `DynamicCache` of its own, have it make a bounded one."""
    if choose_generation_cache(model, CACHE, BoundedCache):
        model.base_model.register_forward_pre_hook(_supply_cache, with_kwargs=True)


def _supply_cache(base: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wanted = base.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    given = len(args) > 1 or any(isinstance(value, Cache) for value in kwargs.values())
    if given or not wanted or torch.is_grad_enabled():
        return None
    return args, {**kwargs, CACHE: BoundedCache(config=base.config)}
