"""Evaluators. Each runs from `evaluate.py`, as a Lightning callback, and in an experiment."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eval.callback import EvaluatorCallback
    from eval.commands.chat.conversation import Conversation
    from eval.core.parsing import evaluator

__all__ = ["Conversation", "EvaluatorCallback", "evaluator"]

_HOMES = {
    "Conversation": "eval.commands.chat.conversation",
    "EvaluatorCallback": "eval.callback",
    "evaluator": "eval.core.parsing",
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'eval' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
