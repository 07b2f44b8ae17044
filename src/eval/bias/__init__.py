"""Methods that locate a stereotype in a model, and remove it.

Configs name `eval.bias.SAETraining` and `eval.bias.Debiasing`, which are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eval.bias.debiasing import Debiasing
    from eval.bias.sfc.sae_training import SAETraining

__all__ = ["Debiasing", "SAETraining"]
_HOMES = {"Debiasing": "eval.bias.debiasing", "SAETraining": "eval.bias.sfc.sae_training"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'eval.bias' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
