"""Digests of weights, which tell whether two models are the same."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from tam.support.errors import TamError, first_line
from tam.support.files import read_json

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """A digest of named tensors, whatever their order."""
    parts = []
    for name, tensor in tensors:
        raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        parts.append(f"{name} {tuple(tensor.shape)} {hashlib.sha256(raw.data).hexdigest()}")
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()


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
    def find(file: str) -> str | None:
        return cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )

    for file in _WEIGHT_FILES:
        if single := find(file):
            return [Path(single)]
        if index := find(f"{file}.index.json"):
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
