"""Work out the attention settings of each layer that a run, or its control, trains."""

from dataclasses import asdict, fields, replace
from typing import Any

import torch

from tam.attention.config import ORDINARY, TorusConfig, platter_width, resolve
from tam.attention.rotary import usual_frequencies
from tam.attention.torus import Torus
from tam.hosts.architectures import Heads, architecture_of
from tam.hosts.conversions import Conversions
from tam.hosts.replace import layer_indices, plan
from tam.models.opening import OpenedModel
from tam.support.errors import TamError, check_choice


def plan_layers(
    host: OpenedModel, layers: Any, torus: TorusConfig, per_layer: dict[int, dict[str, Any]]
) -> Conversions:
    """Return the settings of each layer to train. One that is already converted cannot change."""
    config = host.config
    architecture_of(config)
    indices = layer_indices(layers, config.num_hidden_layers, "model.layers")
    if strays := sorted(per_layer.keys() - set(indices)):
        raise TamError(f"model.per_layer names layers {strays}. Add them to model.layers.")
    planned: Conversions = {}
    for index in indices:
        changes = {name: _number(value) for name, value in per_layer.get(index, {}).items()}
        for name in changes:
            check_choice("A setting in model.per_layer", name, [f.name for f in fields(torus)])
        planned |= plan(config, [index], replace(torus, **changes))
        if index in host.conversions:
            _check_unchanged(index, host.conversions[index], planned[index])
    return planned


def control_of(config: TorusConfig, heads: Heads) -> TorusConfig:
    """Return a control's settings: ordinary attention with as many parameters as `config`."""
    width = platter_width(config, heads.kv, heads.width)
    with torch.random.fork_rng(devices=[]):
        torus = Torus(resolve(config), width, usual_frequencies(width // 2), heads[:2])
    count = sum(parameter.numel() for parameter in torus.parameters())
    return replace(ORDINARY, head_scales=count)


def _check_unchanged(layer: int, saved: TorusConfig, asked: TorusConfig) -> None:
    settings = asdict(replace(saved, backend=asked.backend))
    if different := [f"{k}: {v}" for k, v in settings.items() if v != getattr(asked, k)]:
        raise TamError(
            f"Layer {layer} of model.host is already converted, with {', '.join(different)}. Give "
            "it these settings to train it further, or leave it out of model.layers to keep it."
        )


def _number(value: Any) -> Any:
    """Convert a numeric string to a float, since untyped YAML reads `1e-4` as a string."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
