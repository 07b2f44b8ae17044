"""Reads and records a model's context lengths: the trained one and the extended one."""

from collections.abc import Iterable

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tam.hosts.rotary import pin_factor
from tam.hosts.sliding import lift_window, shared_window

# Config keys of an extended model: its trained length, and the layers with untrained projections.
HOST_LENGTH, HOST_LAYERS = "tam_trained_length", "tam_untrained_layers"
_LENGTH_NAMES = (
    HOST_LENGTH, "max_position_embeddings", "n_positions", "max_seq_len", "max_context_length",
)  # fmt: skip


def trained_length(config: PreTrainedConfig) -> int | None:
    """Return the context length before any extension, or None if the model declares none."""
    config = config.get_text_config()
    return next(filter(None, (getattr(config, name, None) for name in _LENGTH_NAMES)), None)


def known_offsets(config: PreTrainedConfig) -> int:
    """Return the span that a model trained on: its context, or a window shared by all layers."""
    trained = trained_length(config) or 0
    return min(trained, shared_window(config) or trained)


def declared_length(config: PreTrainedConfig) -> int | None:
    """Return the length that a model has been extended to, or None if it is not extended."""
    return config.max_position_embeddings if hasattr(config, HOST_LENGTH) else None


def declare_length(
    config: PreTrainedConfig,
    length: int,
    untrained: Iterable[int],
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> None:
    """Write `length` wherever other programs look for it, and record the trained length.

    `untrained` layers were converted only for extension, so an export need not keep them float32.
    """
    setattr(config, HOST_LAYERS, sorted({*getattr(config, HOST_LAYERS, ()), *untrained}))
    setattr(config, HOST_LENGTH, known_offsets(config))
    lift_window(config)
    pin_factor(config)
    config.max_position_embeddings = length
    if tokenizer is not None:
        tokenizer.model_max_length = length


def lengthen_generation(model: PreTrainedModel) -> None:
    """Raise the generation config's `max_length`, which would otherwise refuse long prompts."""
    if (settings := model.generation_config).max_length is not None:
        settings.max_length = max(settings.max_length, model.config.max_position_embeddings)
