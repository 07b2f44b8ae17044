"""Finds a base model's RoPE frequencies, which may vary by layer or length, or be absent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tam.hosts.architectures import architecture_of

FULL = "full_attention"


class Rotary(NamedTuple):
    """The module and buffer name that hold one layer's RoPE frequencies."""

    module: nn.Module
    buffer: str

    @property
    def inv_freq(self) -> Tensor:
        """The current frequencies, which a cast may have rounded or a long input rescaled."""
        return getattr(self.module, self.buffer)

    def fresh(self, config: PreTrainedConfig) -> Tensor:
        """Compute the frequencies again from the config, unrounded and on the CPU."""
        with torch.device("cpu"):
            return getattr(type(self.module)(config), self.buffer)


def rotary_of(model: PreTrainedModel, layer: int) -> Rotary | None:
    """Return a layer's `Rotary`, or None if it has learned positions or no positions."""
    config, name = model.config, architecture_of(model.config).rotary
    turned = getattr(config, "no_rope_layers", None)  # despite its name, 1 means rotary
    if name is None or (turned and not turned[layer]):
        return None
    module = getattr(model.base_model, name)
    if hasattr(module, "inv_freq"):
        return Rotary(module, "inv_freq")
    return Rotary(module, f"{config.layer_types[layer]}_inv_freq")


def schemes(config: PreTrainedConfig) -> dict[str, dict[str, Any]]:
    """Return the config's RoPE settings by layer type. Most models have one set for all layers."""
    settings = getattr(config, "rope_parameters", None) or {}
    by_type = {kind: own for kind, own in settings.items() if isinstance(own, dict)}
    return by_type or ({FULL: settings} if settings else {})


class Rescaling(NamedTuple):
    kind: str  # longrope switches once, and dynamic changes with every further token
    after: int  # the longest input that keeps the original frequencies

    def outdates(self, cached: int, length: int) -> bool:
        """Say whether the first `cached` tokens have other frequencies in an input this long."""
        return length > self.after and (self.kind == "dynamic" or cached <= self.after)


def rescaling(config: PreTrainedConfig) -> Rescaling | None:
    """Return how the RoPE frequencies change with the input's length, or None if they do not."""
    for settings in schemes(config).values():
        kind = settings.get("rope_type", "default")
        if kind == "longrope":
            return Rescaling(kind, settings["original_max_position_embeddings"])
        if "dynamic" in kind:
            return Rescaling("dynamic", config.max_position_embeddings)
    return None


def is_dynamic(config: PreTrainedConfig) -> bool:
    """Say whether RoPE frequencies differ at every length, which rules out laps and grouping."""
    found = rescaling(config)
    return found is not None and found.kind == "dynamic"


def pin_factor(config: PreTrainedConfig) -> None:
    """Write out a scaling factor that is implied by the length, before the length is changed."""
    for settings in schemes(config).values():
        if settings.get("rope_type") in ("yarn", "longrope") and settings.get("factor") is None:
            original = settings["original_max_position_embeddings"]
            settings["factor"] = config.max_position_embeddings / original


@contextmanager
def forgetting_lengths(model: PreTrainedModel) -> Iterator[None]:
    """Reset dynamic RoPE for each new text. It otherwise keeps its longest input's frequencies."""
    with ExitStack() as hooks:
        for module in model.modules():
            if "dynamic" in str(getattr(module, "rope_type", "")):
                hooks.enter_context(module.register_forward_pre_hook(_reset, with_kwargs=True))
        yield


def _reset(rotary: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Reset the frequencies at the start of a text, by running the module on a single position."""
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    if (positions := given["position_ids"]).min() == 0:
        rotary.forward(**given | {"position_ids": torch.zeros_like(positions[..., :1])})
