"""Which loaded model is this? For the files that it came from, see `fingerprint.py`.

exact_digest   bit for bit: whether saved rows may be used again
identity       its shape and its converted layers, in any dtype: for plans and CSV files
host_identity  the fingerprint of its pretrained model, for the same
"""

from dataclasses import asdict
from typing import Any

import torch
from transformers import PreTrainedModel

from tam.attention.config import TorusConfig
from tam.hosts.architectures import heads_of
from tam.hosts.conversions import conversions
from tam.hosts.saving import origin_of
from tam.support.digests import digest, digest_of

HOST = "host_"
ROWS = 1024
FORMAT_1_SETTINGS = (
    "depth", "lambda_distance", "period", "collar", "window_size", "wrap", "layout", "fusion_mode",
    "fusion_rank", "pe",
)  # fmt: skip


def exact_digest(model: PreTrainedModel) -> str:
    return digest(item for item in model.state_dict().items() if torch.is_tensor(item[1]))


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
        "model": str(model.config.name_or_path),
        "shape": f"{model.config.num_hidden_layers}x{heads_of(model.config).query}",
        "weights": digest([("", model.get_input_embeddings().weight[:ROWS].signbit())])[:12],
        "torus": digest_of(layers)[:12] if layers else "none",
    }


def host_identity(model: PreTrainedModel) -> dict[str, str]:
    """In words that a spreadsheet leaves alone. Empty unless `tam.load` gave the model."""
    facts = (origin_of(model) or {}).get("identity", {})
    return {HOST + name: f"x{digest_of([x])}" if x else "" for name, x in facts.items()}
