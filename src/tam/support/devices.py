"""Sends small tensors to a device without making the CPU wait."""

import torch
from torch import Tensor


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` to the device. A plain `.to` would wait for a CUDA device to finish its queue."""
    return x.to(device, non_blocking=device.type == "cuda")
