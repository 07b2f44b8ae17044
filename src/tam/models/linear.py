"""Sets the precision of a float32 model's linear layers, for training and for every task.

    float32    frozen weights that fit in float16 are packed in it; the arithmetic stays float32
    bfloat16   inputs and weights are rounded to it, which some CPUs multiply several times faster
    int8       frozen weights are packed in 8 bits, and inputs are rounded for each token

The residual stream, norms, rotary positions, attention and the head keep float32 precision.
"""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from tam.hosts.architectures import is_supported, quantization_of
from tam.models.packed import PackedLinear, fits_float16
from tam.support import pages
from tam.support.errors import TamError
from tam.support.internals import fbgemm

PACKING_THREADS = 4  # each holds a float32 copy of one weight


def check_float32(dtype: torch.dtype, quantize: str | None = None) -> None:
    if quantize or dtype != torch.float32:
        found = quantize or str(dtype).removeprefix("torch.")
        raise TamError(
            f"bfloat16_linear is for a float32 model, and this one would be in {found}. Leave out "
            "one of the two."
        )


def can_pack(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether linear layers can be packed. Unknown architectures may read `weight` directly."""
    is_plain = is_supported(config) and not quantization_of(config)
    return is_plain and device.type == "cpu" and dtype == torch.float32 and fbgemm.has_float16()


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """Return the model's linear layers by name, except those inside a `Torus`."""
    named = model.named_modules()
    return {n: x for n, x in named if isinstance(x, nn.Linear | Conv1D) and ".torus." not in n}


def multiply_in_bfloat16(model: PreTrainedModel, *, training: bool = False) -> None:
    """Run linear layers, except the head, in bfloat16. `training` keeps trained weights float32."""
    for layer in linear_layers(model).values():
        if layer is not model.get_output_embeddings():
            layer.forward = partial(_in_bfloat16, layer)
            for weight in layer.parameters():
                if not (training and weight.requires_grad):
                    weight.data = weight.data.bfloat16()


def _in_bfloat16(layer: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return type(layer).forward(layer, x).float()


def pack_frozen(model: nn.Module, int8: Collection[str] = ()) -> None:
    """Pack frozen layers in place: in 8 bits if named in `int8`, else in float16 if they fit.

    One that does not fit is cast to float32. One with a replaced `forward` is left as it is.
    """

    def pack(name: str) -> None:
        layer: Any = model.get_submodule(name)
        if "forward" in vars(layer) or any(x.requires_grad for x in layer.parameters()):
            return
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        if name in int8 or fits_float16(weight):
            model.set_submodule(name, PackedLinear(weight, layer.bias, name in int8).eval())
            if weight.dtype != torch.float32:  # else it may be the embedding's too
                pages.discard(layer.weight)
            pages.trim_heap()
        else:
            layer.float()

    sizes = {name: layer.weight.numel() for name, layer in linear_layers(model).items()}
    with ThreadPoolExecutor(min(PACKING_THREADS, torch.get_num_threads())) as pool:
        # Largest first, while there is still memory for their float32 copies.
        list(pool.map(pack, sorted(sizes, key=lambda name: -sizes[name])))


def fuse_activations(model: nn.Module) -> None:
    """Fuse Phi's and GPT-2's GELU, whose eight operations keep four tensors for backward."""
    for name in [n for n, x in model.named_modules() if isinstance(x, NewGELUActivation)]:
        model.set_submodule(name, nn.GELU("tanh"))
