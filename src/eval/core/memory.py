"""Estimate memory needs, and refuse work that cannot fit before it starts."""

import psutil
import torch
from transformers import PreTrainedModel

from tam.attention.long.blocks import BYTES_A_NUMBER
from tam.hosts.architectures import heads_of, is_supported
from tam.hosts.conversions import tori
from tam.hosts.sliding import local_layers, shared_window
from tam.support.errors import TamError


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def cache_bytes(model: PreTrainedModel, tokens: int, layers: int | None = None) -> int:
    """Return the float32 size of the keys and values of `tokens`, by default in all layers."""
    _, heads, width = heads_of(model.config)
    return 2 * tokens * (layers or model.config.num_hidden_layers) * heads * width * 4


def reading_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Return a lower bound on a text's KV cache size, or 0 for an unsupported architecture."""
    config = model.config
    if not is_supported(config):
        return 0
    local, converted, held = local_layers(config), tori(model), 0.0
    itemsize = model.get_input_embeddings().weight.dtype.itemsize
    for layer in range(config.num_hidden_layers):
        window = config.sliding_window if layer in local else shared_window(config)
        far = 1.0
        if (torus := converted.get(layer)) is not None:
            window = torus.config.window_size
            if torus.calibration is not None:
                far = float((torus.calibration.reach > 0).float().mean())
            if torus.config.sectors:
                far *= BYTES_A_NUMBER / itemsize
        held += far * min(tokens, window or tokens)
    return cache_bytes(model, round(held), layers=1) * itemsize // 4


def require_memory(model: PreTrainedModel, needed: int, work: str) -> None:
    if needed > (free := free_bytes(model.device)):
        raise TamError(
            f"{work} needs about {needed / 1e9:.1f} GB beside the model, and {free / 1e9:.1f} GB "
            f"are free on {model.device}. Use shorter inputs, or make room."
        )
