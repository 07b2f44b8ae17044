"""Telling whether a CSV or a plan was made for this model."""

import re
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from eval.core.journal import digest_of
from tam.attention.config import TorusConfig
from tam.hosts.architectures import heads_of
from tam.hosts.conversions import conversions
from tam.models.identity import digest
from tam.support.errors import TamError

ROWS = 1024
FORMAT_1_SETTINGS = (
    "depth", "lambda_distance", "period", "collar", "window_size", "wrap", "layout", "fusion_mode",
    "fusion_rank", "pe",
)  # fmt: skip


def hashed_settings(config: TorusConfig) -> dict[str, Any]:
    """Saved digests cannot be parsed, so a later setting counts only where it is in use."""
    defaults = asdict(TorusConfig())
    settings = asdict(config).items()
    kept = {k: v for k, v in settings if k in FORMAT_1_SETTINGS or v != defaults[k]}
    return kept | {"backend": None}


def identity(model: PreTrainedModel) -> dict[str, str]:
    """Cheap, and the same in every dtype: casts keep the embedding's signs."""
    layers = {str(i): hashed_settings(config) for i, config in conversions(model).items()}
    return {
        "model": str(model.name_or_path),
        "shape": f"{model.config.num_hidden_layers}x{heads_of(model.config).query}",
        "weights": digest([("", model.get_input_embeddings().weight[:ROWS].signbit())])[:12],
        "torus": digest_of(layers)[:12] if layers else "none",
    }


def same_name(first: str, second: str) -> bool:
    """Whether two hub ids or folders end alike. SAELens calls GPT-2 "gpt2-small"."""
    ends = (re.sub("[^a-z0-9]", "", Path(name).name.lower()) for name in (first, second))
    return len({"gpt2" if end == "gpt2small" else end for end in ends}) == 1


def check_identity(recorded: dict[str, str], model: PreTrainedModel, path: str) -> None:
    """Facts that the file does not record are not checked."""
    actual = identity(model)
    differs = {name for name in actual if recorded.get(name, actual[name]) != actual[name]}
    if differs & {"shape", "weights"}:
        raise TamError(
            f"{path} was made for another model, {recorded.get('model', 'of other weights')}, not "
            f"for {actual['model']}. Make it again with this --model."
        )
    if "model" in differs and not same_name(recorded["model"], actual["model"]):
        warnings.warn(
            f"{path} was made for {recorded['model']}. {actual['model']} has the same embedding, "
            "but its other weights may differ.",
            stacklevel=2,
        )
    if "torus" in differs:
        warnings.warn(
            f"{path} was made for this host with other converted layers. Heads and features may "
            "have moved since.",
            stacklevel=2,
        )
