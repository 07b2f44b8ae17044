"""Handles a base model's own sliding windows: in some layers, or one shared by all layers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from transformers import PreTrainedConfig

from tam.hosts.architectures import ORIGIN, architecture_of, is_supported
from tam.support.modes import swapped

HOST_WINDOW = "tam_host_window"  # config key: the window that `lift_window` removed


def shared_window(config: PreTrainedConfig) -> int | None:
    """Return the window that all layers share, as in Mistral. It counts the query's own token."""
    shares = is_supported(config) and architecture_of(config).shares_window
    return config.sliding_window if shares else None


def local_layers(config: PreTrainedConfig) -> set[int]:
    """Return the layers that `layer_types` marks as sliding. Extension leaves them unchanged."""
    kinds = getattr(config, "layer_types", None) or ()
    return {layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"}


def global_layers(config: PreTrainedConfig) -> list[int]:
    return sorted(set(range(config.num_hidden_layers)) - local_layers(config))


def is_idle(config: PreTrainedConfig) -> bool:
    """Say whether a shared window is so wide that it hides nothing, as Phi-4-mini's is."""
    return (shared_window(config) or 0) >= config.max_position_embeddings


def sliding_layers(config: PreTrainedConfig) -> set[int]:
    if shared_window(config) and not is_idle(config):
        return set(range(config.num_hidden_layers))
    return local_layers(config)


def lift_window(config: PreTrainedConfig) -> None:
    """Take a shared window out of the masks and the cache, so that layers can see past it."""
    if shared_window(config):
        setattr(config, HOST_WINDOW, config.sliding_window)
        config.sliding_window = None


@contextmanager
def host_window(config: PreTrainedConfig) -> Iterator[None]:
    """Temporarily restore the sliding window that `lift_window` removed."""
    # An earlier release's export has it only in the record of its base model.
    recorded = getattr(config, ORIGIN, None) or {"identity": {"config": {}}}
    window = getattr(config, HOST_WINDOW, recorded["identity"]["config"].get("sliding_window"))
    is_lifted = window and architecture_of(config).shares_window and not config.sliding_window
    with swapped(config, "sliding_window", window) if is_lifted else nullcontext():
        yield
