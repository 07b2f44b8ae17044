"""Builds the classes that exported folders load as. Those folders import this module by name."""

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
from tam.hosts.edits import attach_edit, blank_edit
from tam.hosts.replace import convert
from tam.hosts.saving import FORMAT_VERSION, save_as_converted
from tam.support.files import check_format
from tam.support.internals.transformers import add_to_package, keep_in_float32


def conversions_in(config: PreTrainedConfig) -> Conversions:
    """Return the converted layers that an exported config declares, or {} for any other config."""
    if not config.model_type.startswith(EXPORT_PREFIX):
        return {}
    check_format("The exported model", config.tam["format_version"], FORMAT_VERSION)
    return from_primitives(config.tam["layers"])


@cache
def exported_classes(host: str, module: str = __name__) -> tuple[Any, Any]:
    """Return the config and model classes for exports of model type `host`, placed in `module`."""
    host_config: Any = CONFIG_MAPPING[host]
    host_model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[host_config]

    _share_default_targets(host, EXPORT_PREFIX + host)
    # `transformers serve` loads the config, which runs this function, and then looks up the
    # architecture by this name. The Auto class resolves it for each base model.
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
            for settings in config.tam.get("edits", ()):
                attach_edit(self, edit := blank_edit(settings, config.hidden_size))
                trained.add(edit)
            save_as_converted(self)
            keep_in_float32(self, {f"{n}." for n, m in self.named_modules() if m in trained})

    for cls in (ToroidalConfig, ToroidalForCausalLM):
        cls.__qualname__, cls.__module__ = cls.__name__, module
    return ToroidalConfig, ToroidalForCausalLM


def _blank(host: str, which: int) -> Any:
    """Return an empty instance for pickle, which cannot find these generated classes by name."""
    return object.__new__(exported_classes(host)[which])


def register_for(config: Mapping[str, Any]) -> None:
    """Register an export's classes, so that the Auto classes load it without remote code."""
    model_type = str(config.get("model_type"))
    host = model_type.removeprefix(EXPORT_PREFIX)
    if model_type != host and host in ARCHITECTURES:
        config_class, model_class = exported_classes(host)
        AutoConfig.register(model_type, config_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)


def _share_default_targets(host_type: str, model_type: str) -> None:
    """Give an export's model type the default LoRA targets, which peft looks up by model type."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    defaults[model_type] = defaults.get(host_type, list(ARCHITECTURES[host_type].qkv[::2]))
