"""The classes that an exported folder loads as. Every such folder imports this module by name."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
)

from tam.hosts.architectures import ARCHITECTURES, EXPORT_PREFIX, attention_of
from tam.hosts.context import HOST_LAYERS
from tam.hosts.conversions import Conversions, from_primitives
from tam.hosts.replace import convert
from tam.hosts.saving import FORMAT_VERSION
from tam.support.files import check_format
from tam.support.internals.transformers import add_to_package, keep_in_float32


def conversions_in(config: PreTrainedConfig) -> Conversions:
    """The converted layers that an exported config declares. Empty for any other config."""
    if not config.model_type.startswith(EXPORT_PREFIX):
        return {}
    check_format("The exported model", config.tam["format_version"], FORMAT_VERSION)
    return from_primitives(config.tam["layers"])


@cache
def exported_classes(host: str, module: str = __name__) -> tuple[Any, Any]:
    """The config and model classes of an exported host, as members of `module`."""
    host_config: Any = CONFIG_MAPPING[host]
    host_model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[host_config]

    _share_default_targets(host, EXPORT_PREFIX + host)
    # `transformers serve` reads the config, which brings it here, and then looks for its
    # architecture by this name. The Auto class finds each host's own.
    add_to_package("ToroidalForCausalLM", AutoModelForCausalLM)

    class ToroidalConfig(host_config):
        model_type = EXPORT_PREFIX + host

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _blank, (host, 0), self.__getstate__()

    class ToroidalForCausalLM(host_model):
        config_class = ToroidalConfig

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _blank, (host, 1), self.__getstate__()

        def __init__(self, config: PreTrainedConfig) -> None:
            super().__init__(config)
            layers = conversions_in(config)
            convert(self, layers)
            untrained = getattr(config, HOST_LAYERS, ())
            attentions = {layer: attention_of(self, layer) for layer in layers}
            trained = {a.torus if layer in untrained else a for layer, a in attentions.items()}
            keep_in_float32(self, {f"{n}." for n, m in self.named_modules() if m in trained})

    for cls in (ToroidalConfig, ToroidalForCausalLM):
        cls.__qualname__, cls.__module__ = cls.__name__, module
    return ToroidalConfig, ToroidalForCausalLM


def _blank(host: str, which: int) -> Any:
    """For pickle, which finds a class by its name. These are made at need, and share two names."""
    return object.__new__(exported_classes(host)[which])


def register_for(config: Mapping[str, Any]) -> None:
    """If this config.json is an export's, let the Auto classes load it with no remote code."""
    model_type = str(config.get("model_type"))
    host = model_type.removeprefix(EXPORT_PREFIX)
    if model_type != host and host in ARCHITECTURES:
        config_class, model_class = exported_classes(host)
        AutoConfig.register(model_type, config_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)


def _share_default_targets(host_type: str, model_type: str) -> None:
    """Let a `LoraConfig` with no targets, which goes by the model type, work on an export."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    defaults[model_type] = defaults.get(host_type, list(ARCHITECTURES[host_type].qkv[::2]))
