"""The length that a model was trained on, and the one that it has been extended to."""

from collections.abc import Iterable

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tam.hosts.rotary import pin_factor
from tam.hosts.sliding import lift_window, shared_window

# In an extended model's config: its earlier length, and the layers whose projections are the host's
HOST_LENGTH, HOST_LAYERS = "tam_trained_length", "tam_untrained_layers"
_LENGTH_NAMES = (
    HOST_LENGTH, "max_position_embeddings", "n_positions", "max_seq_len", "max_context_length",
)  # fmt: skip


def trained_length(config: PreTrainedConfig) -> int | None:
    """The context before any extension. Some models, such as recurrent ones, declare none."""
    config = config.get_text_config()
    return next(filter(None, (getattr(config, name, None) for name in _LENGTH_NAMES)), None)


def known_offsets(config: PreTrainedConfig) -> int:
    """The distances that a host has learned: its trained length, or a window in all its layers."""
    trained = trained_length(config) or 0
    return min(trained, shared_window(config) or trained)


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
    setattr(config, HOST_LENGTH, known_offsets(config))
    lift_window(config)
    pin_factor(config)
    config.max_position_embeddings = length
    if tokenizer is not None:
        tokenizer.model_max_length = length


def lengthen_generation(model: PreTrainedModel) -> None:
    """A host's own `max_length` would refuse the prompts that the model was extended for."""
    if (settings := model.generation_config).max_length is not None:
        settings.max_length = max(settings.max_length, model.config.max_position_embeddings)
