"""Finds which layers of a model are converted, and with which settings."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from transformers import PreTrainedModel

from tam.attention.config import TorusConfig, parse
from tam.attention.torus import Torus
from tam.hosts.architectures import attention_of, is_supported
from tam.hosts.edits import edits_of

Conversions = dict[int, TorusConfig]


def tori(model: PreTrainedModel) -> dict[int, Torus]:
    """Return each converted layer's `Torus` by layer index, or {} if the model has none."""
    if not is_supported(model.config):
        return {}
    attentions = {i: attention_of(model, i) for i in range(model.config.num_hidden_layers)}
    cores = {i: getattr(attention, "torus", None) for i, attention in attentions.items()}
    return {i: core for i, core in cores.items() if core is not None}


def conversions(model: PreTrainedModel) -> Conversions:
    return {layer: torus.config for layer, torus in tori(model).items()}


def is_ordinary(model: PreTrainedModel) -> bool:
    """Say whether every layer computes standard attention, so that the model runs without TAM."""
    return not edits_of(model) and all(config.is_ordinary for config in conversions(model).values())


def to_primitives(planned: Mapping[int, TorusConfig]) -> dict[str, dict[str, Any]]:
    return {str(layer): asdict(config) for layer, config in sorted(planned.items())}


def from_primitives(saved: Mapping[str, Mapping[str, Any]]) -> Conversions:
    return {int(layer): parse(settings) for layer, settings in saved.items()}
