"""A converted model as a Hugging Face folder.

The folder's `model_type` is our own, so transformers cannot mistake it for the stock host. Its
`auto_map` points at a two-line shim, which takes the classes from this package.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from tam.errors import TamError
from tam.files import check_format, read_json, write_json, write_text
from tam.hosts.adapters import share_default_targets
from tam.hosts.architectures import ARCHITECTURES, EXPORT_PREFIX, attention_of, host_type
from tam.hosts.replace import (
    HOST_LAYERS,
    Conversions,
    conversions,
    convert,
    from_primitives,
    to_primitives,
)

FORMAT_VERSION = 2  # 1 lacks the settings from `gear` on
SHIM = "modeling_tam"

# Exported folders hold this text, so `exported_classes` must keep its name and its place.
_SHIM_TEXT = '''"""Loads this folder as a converted model. Needs the package toroidal-attention."""

from tam.hosts.export import exported_classes

ToroidalConfig, ToroidalForCausalLM = exported_classes({host!r}, __name__)
'''


def save_converted(model: PreTrainedModel, folder: str | Path, **options: Any) -> None:
    """`save_pretrained` for a converted model."""
    if options.get("push_to_hub"):
        raise TamError(
            "That would upload the stock model's config. Call model.push_to_hub instead."
        )
    try:
        # The renamings that undo and redo a host's legacy weight names go by its model_type.
        PreTrainedModel.save_pretrained(model, folder, **{**options, "save_original_format": False})
        if Path(folder, "config.json").exists():  # else this is not the process that saves
            _mark_as_converted(model, Path(folder))
    except BaseException:
        Path(folder, "config.json").unlink(missing_ok=True)  # it would load as the stock model
        raise


def _mark_as_converted(model: PreTrainedModel, folder: Path) -> None:
    host = host_type(model.config)
    write_text(folder / f"{SHIM}.py", _SHIM_TEXT.format(host=host))
    config = read_json(folder / "config.json") | {
        "model_type": EXPORT_PREFIX + host,
        "architectures": ["ToroidalForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{SHIM}.ToroidalConfig",
            "AutoModelForCausalLM": f"{SHIM}.ToroidalForCausalLM",
        },
        "tam": {"format_version": FORMAT_VERSION, "layers": to_primitives(conversions(model))},
    }
    write_json(folder / "config.json", config)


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

    share_default_targets(host, EXPORT_PREFIX + host)

    class ToroidalConfig(host_config):
        model_type = EXPORT_PREFIX + host

    class ToroidalForCausalLM(host_model):
        config_class = ToroidalConfig

        def __init__(self, config: PreTrainedConfig) -> None:
            super().__init__(config)
            layers = conversions_in(config)
            convert(self, layers)
            untrained = getattr(config, HOST_LAYERS, ())
            attentions = {layer: attention_of(self, layer) for layer in layers}
            trained = {a.torus if layer in untrained else a for layer, a in attentions.items()}
            self._keep_in_fp32_modules_strict = {
                f"{name}." for name, module in self.named_modules() if module in trained
            }

    for cls in (ToroidalConfig, ToroidalForCausalLM):
        cls.__qualname__, cls.__module__ = cls.__name__, module
    return ToroidalConfig, ToroidalForCausalLM


def register_for(config: Mapping[str, Any]) -> None:
    """If this config.json is an export's, let the Auto classes load it with no remote code."""
    model_type = str(config.get("model_type"))
    host = model_type.removeprefix(EXPORT_PREFIX)
    if model_type != host and host in ARCHITECTURES:
        config_class, model_class = exported_classes(host)
        AutoConfig.register(model_type, config_class, exist_ok=True)
        AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)
