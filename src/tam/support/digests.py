"""Hashes JSON, tensors and files. Saved files hold these digests, so none may change."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def digest_of(content: Any) -> str:
    """Hash JSON-like content, which may also hold arrays and tensors."""
    sha = hashlib.sha256()
    for part in content if isinstance(content, list | tuple) else [content]:
        sha.update(json.dumps(part, sort_keys=True, default=lambda x: x.tolist()).encode())
    return sha.hexdigest()[:16]


def digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Hash named tensors, whatever their order."""
    parts = []
    for name, tensor in tensors:
        raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        parts.append(f"{name} {tuple(tensor.shape)} {hashlib.sha256(raw.data).hexdigest()}")
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
