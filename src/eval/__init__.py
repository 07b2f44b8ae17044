"""Evaluators. Each runs from `evaluate.py`, as a Lightning callback, and in an experiment."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eval.callback import EvaluatorCallback
    from eval.core.parsing import evaluator

__all__ = ["EvaluatorCallback", "evaluator"]

_HOMES = {"EvaluatorCallback": "eval.callback", "evaluator": "eval.core.parsing"}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'eval' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
