"""The sliding windows that a host has of its own: in some layers, or one for them all."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from transformers import PreTrainedConfig

from tam.hosts.architectures import ORIGIN, architecture_of, is_supported
from tam.support.modes import swapped

HOST_WINDOW = "tam_host_window"  # in a config whose window has been lifted


def shared_window(config: PreTrainedConfig) -> int | None:
    """The tokens that every layer sees, itself included, in a host such as Mistral."""
    shares = is_supported(config) and architecture_of(config).shares_window
    return config.sliding_window if shares else None


def local_layers(config: PreTrainedConfig) -> set[int]:
    """Those that slide beside others that do not. Extension leaves them as they are."""
    kinds = getattr(config, "layer_types", None) or ()
    return {layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"}


def global_layers(config: PreTrainedConfig) -> list[int]:
    return sorted(set(range(config.num_hidden_layers)) - local_layers(config))


def is_idle(config: PreTrainedConfig) -> bool:
    """Whether a shared window is so wide that it hides nothing, as Phi-4-mini's is."""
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
    """Meanwhile a window that was lifted is back, as the host was published."""
    # An earlier release's export has it only in the record of its host.
    recorded = getattr(config, ORIGIN, None) or {"identity": {"config": {}}}
    window = getattr(config, HOST_WINDOW, recorded["identity"]["config"].get("sliding_window"))
    is_lifted = window and architecture_of(config).shares_window and not config.sliding_window
    with swapped(config, "sliding_window", window) if is_lifted else nullcontext():
        yield
