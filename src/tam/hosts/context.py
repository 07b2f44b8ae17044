"""How many tokens a model can read."""

import warnings
from collections.abc import Iterable

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tam.config import TorusConfig
from tam.errors import TamError
from tam.hosts.replace import HOST_LAYERS, HOST_LENGTH, conversions
from tam.hosts.scratch import ToroidalLMConfig

_LENGTH_NAMES = (
    HOST_LENGTH, "max_position_embeddings", "n_positions", "max_seq_len", "max_context_length",
)  # fmt: skip


def trained_length(config: PreTrainedConfig) -> int | None:
    """The context before any extension. Some models, such as recurrent ones, declare none."""
    config = config.get_text_config()
    return next(filter(None, (getattr(config, name, None) for name in _LENGTH_NAMES)), None)


def declared_length(config: PreTrainedConfig) -> int | None:
    """The length that a model has been extended to, if it has been."""
    return config.max_position_embeddings if hasattr(config, HOST_LENGTH) else None


def declare_length(
    config: PreTrainedConfig,
    length: int,
    untrained: Iterable[int],
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> None:
    """Say `length` wherever other programs look for it, and remember the trained length.

    `untrained` are the layers converted for this alone. An export need not keep them in float32.
    """
    setattr(config, HOST_LAYERS, sorted({*getattr(config, HOST_LAYERS, ()), *untrained}))
    setattr(config, HOST_LENGTH, trained_length(config))
    config.max_position_embeddings = length
    if tokenizer is not None:
        tokenizer.model_max_length = length


def has_relative_positions(config: PreTrainedConfig) -> bool:
    """False for learned absolute positions, which simply end."""
    config = config.get_text_config()
    marks = ("rope_parameters", "rope_theta", "rope_freq_constant", "alibi")
    return isinstance(config, ToroidalLMConfig) or any(getattr(config, m, None) for m in marks)


def usable_length(model: PreTrainedModel) -> int | None:
    """None (unlimited) if no layer ever meets an offset that the host was not trained on."""
    context = trained_length(model.config)
    if context is None or isinstance(model.config, ToroidalLMConfig):
        return None
    if extended := getattr(model, "extended_length", None):  # declared by a baseline method
        return extended
    if declared := declared_length(model.config):
        return declared
    layers = conversions(model)
    safe = (
        has_relative_positions(model.config)
        and len(layers) == model.config.get_text_config().num_hidden_layers
        and all(_stays_within(config, context) for config in layers.values())
    )
    return None if safe else context


def _stays_within(config: TorusConfig, context: int) -> bool:
    if config.wrap:
        return config.period is not None and config.period <= context
    return config.window_size is not None and config.window_size < context and not config.anchors


def length_limit(
    model: PreTrainedModel, asked: int | None, option: str = "--max_length"
) -> int | None:
    """The length to work with: the one asked for if the model can take it, else its usable one."""
    usable = usable_length(model)
    if asked is None:
        return usable
    if usable is not None and asked > usable:
        check_positions(model.config, asked, option)
        warnings.warn(
            f"{option} {asked} is past the {usable} tokens that this model can read safely. "
            "Expect poor scores beyond that length, or use --extend.",
            stacklevel=2,
        )
    return asked


def check_positions(config: PreTrainedConfig, length: int, option: str) -> None:
    context = trained_length(config)
    if context is not None and length > context and not has_relative_positions(config):
        raise TamError(
            f"{option} {length} is longer than this model can take: it has {context} learned "
            f"positions. Use at most {context}."
        )
