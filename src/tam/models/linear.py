"""Linear layers in bfloat16 inside a float32 model, for CPUs that multiply it several times faster.

The residual stream, norms, rotary positions, attention and the head stay in float32.
"""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tam.support.errors import TamError


def check_float32(dtype: torch.dtype, quantize: str | None = None) -> None:
    if quantize or dtype != torch.float32:
        found = quantize or str(dtype).removeprefix("torch.")
        raise TamError(
            f"bfloat16_linear is for a float32 model, and this one would be in {found}. Leave out "
            "one of the two."
        )


def narrow_linear_layers(model: PreTrainedModel, *, training: bool = False) -> None:
    """In place. In `training`, weights that need a gradient are still kept in float32."""
    for name, layer in model.named_modules():
        spared = layer is model.get_output_embeddings() or ".torus." in name
        if isinstance(layer, nn.Linear | Conv1D) and not spared:
            layer.forward = partial(_in_bfloat16, layer)  # type: ignore[method-assign]
            for weight in layer.parameters():
                if not (training and weight.requires_grad):
                    weight.data = weight.data.bfloat16()


def _in_bfloat16(layer: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return type(layer).forward(layer, x).float()
