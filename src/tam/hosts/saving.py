"""Saving a converted model as a Hugging Face folder. `export.py` loads it again.

Plain `save_pretrained` would write a folder that loads, silently, as the stock model. So the
folder's `model_type` is our own, and its `auto_map` points at a two-line shim, which takes the
classes from this package.
"""

from pathlib import Path
from typing import Any

from transformers import (
    PreTrainedModel,
)

from tam.hosts.architectures import EXPORT_PREFIX, host_type
from tam.hosts.conversions import conversions, to_primitives
from tam.support.errors import TamError
from tam.support.files import read_json, write_json, write_text

FORMAT_VERSION = 2  # 1 lacks the settings from `gear` on


SHIM = "modeling_tam"


# Exported folders hold this text, so `exported_classes` must keep its name and its module.
_SHIM_TEXT = '''"""Loads this folder as a converted model. Needs the package toroidal-attention."""

from tam.hosts.export import exported_classes

ToroidalConfig, ToroidalForCausalLM = exported_classes({host!r}, __name__)
'''


def save_converted(model: PreTrainedModel, save_directory: str | Path, **options: Any) -> None:
    """`save_pretrained` for a converted model."""
    folder = Path(save_directory)
    if options.get("push_to_hub"):
        raise TamError(
            "That would upload the stock model's config. Call model.push_to_hub instead."
        )
    try:
        # The renamings that undo and redo a host's legacy weight names go by its model_type.
        PreTrainedModel.save_pretrained(model, folder, **{**options, "save_original_format": False})
        if (folder / "config.json").exists():  # else this is not the process that saves
            _mark_as_converted(model, folder)
    except BaseException:
        (folder / "config.json").unlink(missing_ok=True)  # it would load as the stock model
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
