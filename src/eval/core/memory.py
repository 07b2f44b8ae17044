"""Refusing work that cannot fit in memory, before it starts."""

import psutil
import torch
from transformers import PreTrainedModel

from tam.hosts.architectures import heads_of
from tam.support.errors import TamError


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def cache_bytes(model: PreTrainedModel, tokens: int, layers: int | None = None) -> int:
    """Of the keys and values of so many tokens. None: in all layers."""
    _, heads, width = heads_of(model.config)
    return 2 * tokens * (layers or model.config.num_hidden_layers) * heads * width * 4


def require_memory(model: PreTrainedModel, needed: int, work: str) -> None:
    if needed > (free := free_bytes(model.device)):
        raise TamError(
            f"{work} needs about {needed / 1e9:.1f} GB beside the model, and {free / 1e9:.1f} GB "
            f"are free on {model.device}. Use shorter prompts or words, or make room."
        )
