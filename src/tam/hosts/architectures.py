"""All that differs between the supported architectures, in one table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tam.support.errors import TamError

EXPORT_PREFIX = "tam_"  # before the host's model_type, in an exported folder


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Attribute names inside a transformers model. The defaults are Llama's."""

    # In the base model
    blocks: str = "layers"
    final_norm: str = "norm"
    rotary: str | None = "rotary_emb"
    # In a block
    attention: str = "self_attn"
    mlp: str = "mlp"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    norms_follow: bool = False  # the norms act on each sublayer's output, not on its input
    parallel: Callable[[PreTrainedConfig], bool] = lambda config: False  # MLP beside attention
    # In an attention module
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    fused_order: Literal["head", "role"] | None = None  # a single projection's outermost axis
    output: str = "o_proj"


ARCHITECTURES = {
    "phi": Architecture(
        final_norm="final_layernorm",
        mlp_norm="input_layernorm",
        parallel=lambda config: True,
        output="dense",
    ),
    "gpt_neox": Architecture(
        final_norm="final_layer_norm",
        attention="attention",
        parallel=lambda config: config.use_parallel_residual,
        qkv=("query_key_value",),
        fused_order="head",
        output="dense",
    ),
    "llama": Architecture(),
    "qwen2": Architecture(),
    "gpt2": Architecture(
        blocks="h",
        final_norm="ln_f",
        rotary=None,
        attention="attn",
        attention_norm="ln_1",
        mlp_norm="ln_2",
        qkv=("c_attn",),
        fused_order="role",
        output="c_proj",
    ),
    "olmo2": Architecture(
        attention_norm="post_attention_layernorm",
        mlp_norm="post_feedforward_layernorm",
        norms_follow=True,
    ),
}


class Heads(NamedTuple):
    query: int
    kv: int
    width: int


def host_type(config: PreTrainedConfig) -> str:
    return config.model_type.removeprefix(EXPORT_PREFIX)


def is_supported(config: PreTrainedConfig) -> bool:
    return host_type(config) in ARCHITECTURES


def architecture_of(config: PreTrainedConfig, purpose: str = "Conversion") -> Architecture:
    if not is_supported(config):
        raise TamError(
            f"{purpose} does not support the architecture {config.model_type!r}. "
            f"Use a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[host_type(config)]


def heads_of(config: PreTrainedConfig) -> Heads:
    query = config.num_attention_heads
    return Heads(
        query,
        getattr(config, "num_key_value_heads", None) or query,
        getattr(config, "head_dim", None) or config.hidden_size // query,
    )


def sliding_layers(config: PreTrainedConfig) -> set[int]:
    """The layers to which the host itself gives a sliding window."""
    kinds = getattr(config, "layer_types", None) or ()
    return {layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"}


def rotary_of(model: PreTrainedModel) -> Any:
    """The module that holds the rotary frequencies, `inv_freq`. None for learned positions."""
    name = architecture_of(model.config).rotary
    return getattr(model.base_model, name) if name else None


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    return getattr(model.base_model, architecture_of(model.config).blocks)


def attention_of(model: PreTrainedModel, layer: int) -> nn.Module:
    return getattr(blocks_of(model)[layer], architecture_of(model.config).attention)


def layer_of(name: str) -> int:
    """The layer that a parameter or module of this name lies in."""
    return next(int(part) for part in name.split(".") if part.isdecimal())


def projections_of(model: PreTrainedModel, layer: int) -> list[nn.Module]:
    architecture, attention = architecture_of(model.config), attention_of(model, layer)
    return [getattr(attention, name) for name in (*architecture.qkv, architecture.output)]
