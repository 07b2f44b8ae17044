"""Applies an adapter from a folder or a checkpoint, so that the model gives peft's logits.

The model keeps its own modules and their names. In float32 the adapter is added to the weights. In
half precision that would round most of it away, so its two matrices stay beside each weight.
"""

import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tam.support.errors import TamError, first_line
from tam.support.internals.transformers import import_without_hub_kernels

TOLERANCE = 0.02  # relative to the logits' standard deviation; some models magnify rounding
PEFT = "Load it with peft itself."


def apply_saved(model: PreTrainedModel, name: str, revision: str | None) -> None:
    """Apply the adapter that is saved beside the model's weights."""
    from peft import PeftConfig, PeftModel

    import_without_hub_kernels("bitsandbytes")  # before peft does
    try:
        config = PeftConfig.from_pretrained(name, revision=revision)
    except KeyError as error:
        raise _refusal(name, f"this peft does not know {error}", "Upgrade peft.") from error
    if config.is_prompt_learning:
        raise _refusal(name, "it is a learned prompt, which no weights can hold")
    if getattr(config, "layer_replication", None):
        raise _refusal(name, "it repeats layers")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # it would leave them at zero
        apply(PeftModel.from_pretrained(model, name, revision=revision), name, model)


@torch.no_grad()
def apply(tuner: Any, name: str, model: Any) -> None:
    """Remove peft's layers from the model but keep their effect. Raise if the logits change."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    probe = torch.arange(8, device=model.device)[None]
    wanted = tuner.eval()(input_ids=probe).logits.float()
    is_half = model.get_input_embeddings().weight.dtype.itemsize == 2
    advice, untied = "Use dtype float32." if is_half else PEFT, _untie(model)
    try:
        if is_half:
            for layer in [x for x in model.modules() if isinstance(x, BaseTunerLayer)]:
                _keep_beside(layer)
        tuner.unload() if is_half else tuner.merge_and_unload()
    except (NotImplementedError, AttributeError, ValueError) as error:
        raise _refusal(name, first_line(error), advice) from error
    embedding, head = _ends(model)
    if untied and "forward" not in vars(head) and torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
    elif head is not None and embedding.weight is not head.weight:
        model.config.tie_word_embeddings = False
    if (model(input_ids=probe).logits - wanted).abs().max() > TOLERANCE * wanted.std():
        raise _refusal(name, "it does more than add to the weights of linear layers", advice)
    model.requires_grad_(True)


def _refusal(name: str, why: str, advice: str = PEFT) -> TamError:
    return TamError(f"The adapter of {name} is of a kind that cannot be applied: {why}. {advice}")


def _ends(model: PreTrainedModel) -> list[Any]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [getattr(end, "base_layer", end) for end in ends]


def _untie(model: PreTrainedModel) -> bool:
    """Untie the head from the embedding if either has an adapter, and say whether that happened."""
    embedding, head = _ends(model)
    is_adapted = [embedding, head] != [model.get_input_embeddings(), model.get_output_embeddings()]
    if is_needed := is_adapted and head is not None and embedding.weight is head.weight:
        head.weight = nn.Parameter(head.weight.clone())
    return is_needed


def _keep_beside(adapted: Any) -> None:
    layer, name = adapted.base_layer, adapted.active_adapters[0]
    is_lora = name in getattr(adapted, "lora_A", ()) and isinstance(layer, nn.Linear | Conv1D)
    if not is_lora or name in adapted.lora_variant or adapted.lora_B[name].bias is not None:
        raise NotImplementedError("half precision takes only plain LoRA on linear layers")
    if getattr(layer, "adapter_down", None) is not None:  # merge the base model's adapter first
        merge_in_float32(layer)
    layer.register_buffer("adapter_down", adapted.lora_A[name].weight.detach(), persistent=False)
    layer.register_buffer("adapter_up", adapted.lora_B[name].weight.detach(), persistent=False)
    layer.adapter_scale = adapted.scaling[name]
    layer.forward = partial(_adapted, layer)
    layer.register_state_dict_post_hook(_save_merged)
    layer.register_load_state_dict_pre_hook(_drop_if_replaced)


def _adapted(layer: Any, x: Tensor) -> Tensor:
    out = type(layer).forward(layer, x.to(layer.weight.dtype))
    if (down := layer.adapter_down) is not None:
        out = (
            out + F.linear(F.linear(x.to(down.dtype), down), layer.adapter_up) * layer.adapter_scale
        )
    return out.to(x.dtype)


def _merged(layer: Any) -> Tensor:
    update = layer.adapter_up.float() @ layer.adapter_down.float() * layer.adapter_scale
    return layer.weight.detach().float() + (update.T if isinstance(layer, Conv1D) else update)


def _save_merged(layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    if layer.adapter_down is not None:
        state[f"{prefix}weight"] = _merged(layer)


def _drop_if_replaced(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}weight" in state:
        layer.adapter_down = layer.adapter_up = None


def merge_in_float32(model: nn.Module) -> None:
    """Merge unmerged adapters into float32 weights, since training saves whole weights."""
    for layer in model.modules():
        if getattr(layer, "adapter_down", None) is not None:
            layer.float().weight.data = _merged(layer)
            layer.adapter_down = layer.adapter_up = None  # type: ignore[assignment]
