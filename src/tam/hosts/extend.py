"""Extends a rotary model's context by grouping distant positions, as Self-Extend does."""

import copy
from dataclasses import replace

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tam.attention.config import TorusConfig
from tam.hosts.architectures import architecture_of
from tam.hosts.context import (
    declare_length,
    declared_length,
    known_offsets,
    lengthen_generation,
    trained_length,
)
from tam.hosts.conversions import Conversions, conversions, tori
from tam.hosts.replace import changed, convert, plan
from tam.hosts.rotary import is_dynamic
from tam.hosts.sliding import global_layers, lift_window
from tam.support.errors import MAX_LENGTH, TamError, check_whole

ANCHORS = 64
COLLAR_SHARE = 0.75  # local window / period with sectors, which need no offsets of their own


def extend(
    model: PreTrainedModel, length: int, tokenizer: PreTrainedTokenizerBase | None = None
) -> PreTrainedModel:
    """Let a rotary model read `length` tokens, with no training. In place; returns the model.

    Outputs within the trained length do not change.
    Layers that are already converted keep their other settings and their weights, so a calibrated
    model can be extended further.

    Args:
        model: A base model with rotary positions: any in docs/reference/hosts.md but GPT-2.
        length: The longest input, with what is generated after it.
        tokenizer: If given, its `model_max_length` is set to `length`.
    """
    present = tori(model)
    planned = plan_extension(model.config, length, conversions(model))
    convert(model, {layer: config for layer, config in planned.items() if layer not in present})
    for layer in planned.keys() & present.keys():
        present[layer].config = planned[layer]
    declare_length(model.config, length, planned.keys() - present.keys(), tokenizer)
    lengthen_generation(model)
    return changed(model)


def plan_extension(
    host: PreTrainedConfig, length: int, present: Conversions, option: str = "length"
) -> Conversions:
    """Return the settings of each full-attention layer for `length`. This needs no weights."""
    check_whole(option, length)
    if architecture_of(host, "Extension").rotary is None:
        raise TamError(
            f"{option} {length} needs a model with rotary positions. A {host.model_type} model has "
            f"{trained_length(host)} learned ones, and cannot read past them."
        )
    if is_dynamic(host):
        raise TamError(
            f"{option} {length} needs fixed rotary frequencies, and this model's ('dynamic') "
            "change with the input's length."
        )
    period = known_offsets(host)
    if length <= (reads := declared_length(host) or period):
        raise TamError(
            f"{option} {length} would change nothing: this model already reads {reads} tokens. "
            "Ask for more, or use it as it is."
        )
    if length > MAX_LENGTH:
        raise TamError(f"{option} {length} is over the limit of {MAX_LENGTH} tokens.")

    planned: Conversions = {}
    lift_window(host := copy.copy(host))
    for layer in global_layers(host):
        config = present.get(layer, TorusConfig(depth=1, lambda_distance=0))
        planned |= plan(host, [layer], _in_gear(config, length, period))
    if not planned:
        raise TamError(f"{option} {length} is not needed: every layer has a sliding window.")
    return planned


def with_sectors(config: TorusConfig, sectors: int, votes: bool) -> TorusConfig:
    """Switch settings from `plan_extension` from grouped positions to top-k block selection."""
    size = max(1, min(config.sector_size, (config.collar or 0) // 4, (config.period or 0) // 16))
    return replace(config, calibrated=True, gear=1, sectors=sectors, sector_size=size, votes=votes)


def without_sectors(config: TorusConfig, length: int) -> TorusConfig:
    """Return the grouped-position settings that `extend` would give this layer for `length`."""
    plain = replace(config, calibrated=False, sectors=0, votes=False, collar=None)
    return _in_gear(plain, length, config.period or length)


def _in_gear(config: TorusConfig, length: int, trained: int) -> TorusConfig:
    """Choose the local window, group size and attention sinks that reach `length` tokens.

    Distant keys get 3/8 of the trained offsets. With the default window, 5/8 of them are in use.
    """
    if config.sectors:  # block selection does not depend on the length
        return config
    if not config.counts_from_start:  # else it may have been trained with grouping throughout
        config = replace(config, exact_length=trained)
    period = config.period or trained
    collar = period // 4 if config.collar is None else config.collar
    gear = -(-8 * (length - collar) // (3 * min(period, trained)))
    anchors = config.anchors or min(ANCHORS, collar // 8)
    return replace(config, period=period, collar=collar, gear=max(1, gear), anchors=anchors)
