"""Which model is this? Each answer is as strict as its use allows.

stored_fingerprint  the weights in a model's files: a checkpoint's host, before it is loaded
exact_digest        a loaded model, bit for bit: whether saved rows may be used again
identity            a loaded model in any dtype, quantised or not: for plans and CSV files
"""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from tam.attention.config import TorusConfig
from tam.hosts.architectures import heads_of
from tam.hosts.conversions import conversions
from tam.support.digests import digest, digest_of
from tam.support.errors import TamError, first_line
from tam.support.files import read_json
from tam.support.internals.transformers import optional_file

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


ROWS = 1024
FORMAT_1_SETTINGS = (
    "depth", "lambda_distance", "period", "collar", "window_size", "wrap", "layout", "fusion_mode",
    "fusion_rank", "pe",
)  # fmt: skip


def stored_fingerprint(name: str, revision: str | None) -> str:
    """The digest of a model's weights as its files hold them.

    It does not depend on how they are sharded, nor on the dtype, quantisation or transformers
    release that they are loaded with.
    """
    try:
        return digest(item for path in _files(name, revision) for item in _tensors(path))
    except SafetensorError as error:
        raise TamError(f"The weights of {name} are damaged ({first_line(error)}).") from error


def _files(name: str, revision: str | None) -> list[Path]:
    for file in _WEIGHT_FILES:
        if single := optional_file(name, file, revision):
            return [Path(single)]
        if index := optional_file(name, f"{file}.index.json", revision):
            shards = sorted(set(read_json(index)["weight_map"].values()))
            return [Path(cached_file(name, shard, revision=revision)) for shard in shards]
    raise TamError(f"{name} has no weights: neither {' nor '.join(_WEIGHT_FILES)}.")


def _tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    if path.suffix == ".safetensors":
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            yield from ((name, file.get_tensor(name)) for name in names)
    else:
        yield from torch.load(path, map_location="cpu", weights_only=True).items()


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
        "model": str(model.name_or_path),
        "shape": f"{model.config.num_hidden_layers}x{heads_of(model.config).query}",
        "weights": digest([("", model.get_input_embeddings().weight[:ROWS].signbit())])[:12],
        "torus": digest_of(layers)[:12] if layers else "none",
    }
