"""From a run's `layers`, `torus` and `per_layer` to the settings of each layer."""

from dataclasses import asdict, fields, replace
from typing import Any

from tam.attention.config import TorusConfig
from tam.hosts.architectures import architecture_of
from tam.hosts.conversions import Conversions
from tam.hosts.replace import layer_indices, plan
from tam.models.opening import OpenedModel
from tam.support.errors import TamError, check_choice


def plan_layers(
    host: OpenedModel, layers: Any, torus: TorusConfig, per_layer: dict[int, dict[str, Any]]
) -> Conversions:
    """Of the layers that the run trains. Those that are converted already cannot change."""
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


def _check_unchanged(layer: int, saved: TorusConfig, asked: TorusConfig) -> None:
    settings = asdict(replace(saved, backend=asked.backend))
    if different := [f"{k}: {v}" for k, v in settings.items() if v != getattr(asked, k)]:
        raise TamError(
            f"Layer {layer} of model.host is already converted, with {', '.join(different)}. Give "
            "it these settings to train it further, or leave it out of model.layers to keep it."
        )


def _number(value: Any) -> Any:
    """YAML reads `1e-4` as a string where no type says otherwise."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
