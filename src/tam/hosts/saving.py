"""Saving a converted model as a Hugging Face folder. `export.py` loads it again.

Plain `save_pretrained` would write a folder that loads, silently, as the stock model. So the
folder's `model_type` is our own, and its `auto_map` points at a two-line shim, which takes the
classes from this package.
"""

from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from transformers import PreTrainedModel

from tam.hosts.architectures import EXPORT_PREFIX, ORIGIN, host_type
from tam.hosts.cards import CARD, is_ours, write_card
from tam.hosts.conversions import conversions, to_primitives
from tam.support.errors import TamError
from tam.support.files import read_json, staged, write_json, write_text

FORMAT_VERSION = 2  # 1 lacks the settings from `gear` on
SHIM = "modeling_tam"
FINGERPRINT, FROZEN = "tam_fingerprint", "tam_frozen"  # on a loaded model
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")

# Exported folders hold this text, so `exported_classes` must keep its name and its module.
_SHIM_TEXT = '''"""Loads this folder as a converted model. Needs the package toroidal-attention."""

from tam.hosts.export import exported_classes

ToroidalConfig, ToroidalForCausalLM = exported_classes({host!r}, __name__)
'''


def save_converted(model: PreTrainedModel, save_directory: str | Path, **options: Any) -> None:
    """`save_pretrained` for a converted model."""
    folder = Path(save_directory)
    if getattr(model, FROZEN, False):
        raise TamError("A model that was loaded with frozen=True cannot be saved. Leave that out.")
    if options.get("push_to_hub"):
        raise TamError(
            "That would upload the stock model's config. Call model.push_to_hub instead."
        )
    is_export = model.config.model_type.startswith(EXPORT_PREFIX)
    if any(hasattr(module, "base_layer") for module in model.modules()):
        if is_export and model.name_or_path == model.config.name_or_path:  # an adapter names it
            return PreTrainedModel.save_pretrained(model, folder, **options)
        raise TamError(
            "This model holds adapters, which would load onto the stock model. Merge them first, "
            "or add them to an export."
        )
    stale = () if options.get("variant") else _WEIGHT_FILES
    with staged(folder, last="config.json", replaces=stale) as unfinished:
        # The renamings that undo and redo a host's legacy weight names go by its model_type.
        PreTrainedModel.save_pretrained(
            model, unfinished, **options | {"save_original_format": False}
        )
        if (unfinished / "config.json").exists():  # else this is not the process that saves
            _mark_as_converted(model, unfinished)
            if not (folder / CARD).exists() or is_ours(folder / CARD):
                describe(unfinished, model)


def describe(folder: Path, model: PreTrainedModel) -> None:
    host = origin_of(model) or {"name": model.config.name_or_path, "revision": None}
    write_card(folder, model, host["name"], host["revision"])


def disown(model: PreTrainedModel) -> None:
    """peft saves this name as an adapter's base, and would load the unchanged model from it."""
    model.name_or_path = (
        f"{Path(model.config.name_or_path).name} (changed since: add adapters to its export)"
    )


def refuse_saving(model: PreTrainedModel) -> None:
    """Mark a model whose packed weights would be missing from its files."""
    setattr(model, FROZEN, True)
    model.save_pretrained = partial(save_converted, model)
    model.base_model.save_pretrained = model.save_pretrained


def refuse_part(*_: Any, **__: Any) -> NoReturn:
    raise TamError(
        "A part of a converted model would load as the stock one. Call save_pretrained on the "
        "whole model."
    )


def origin_of(model: PreTrainedModel) -> dict[str, Any] | None:
    """The name, revision and identity of the pretrained model that this one came from, if known."""
    fingerprint = getattr(model, FINGERPRINT, None)
    return fingerprint.origin() if fingerprint else getattr(model.config, ORIGIN, None)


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
    origin = {ORIGIN: found} if (found := origin_of(model)) else {}
    write_json(folder / "config.json", config | origin)
