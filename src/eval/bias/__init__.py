"""Methods that locate a stereotype in a model. Configs name `eval.bias.SAETraining`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eval.bias.sfc.sae_training import SAETraining

__all__ = ["SAETraining"]


def __getattr__(name: str) -> Any:
    if name != "SAETraining":
        raise AttributeError(f"module 'eval.bias' has no attribute {name!r}")
    from eval.bias.sfc.sae_training import SAETraining

    return SAETraining
