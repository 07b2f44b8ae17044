"""Phrases for the bias tasks' summaries. Layers count from 0, and the embedding is layer −1."""

from collections.abc import Iterable, Mapping, Sequence


def sized(metrics: Mapping[str, float], name: str, spec: str = ".2f") -> str:
    """Format a metric with its 95% interval."""
    value = format(metrics[name], spec)
    if f"{name}_low" not in metrics:
        return f"{value} (one example gives no interval)"
    low, high = (format(metrics[f"{name}_{side}"], spec) for side in ("low", "high"))
    return f"{value} (95% interval {low} to {high})"


def judged(metrics: Mapping[str, float], name: str, spec: str = ".2f") -> str:
    """Format a metric with its 95% interval, and say whether that excludes zero."""
    if f"{name}_low" not in metrics:
        return sized(metrics, name, spec)
    clear = metrics[f"{name}_low"] > 0 or metrics[f"{name}_high"] < 0
    return f"{sized(metrics, name, spec)}, which {'is clear of' if clear else 'could be'} zero"


def layer_name(layer: int) -> str:
    return "the embedding" if layer < 0 else f"layer {layer}"


def layer_label(layer: int) -> str:
    """Return a layer's name as it appears in CSV files and metric names."""
    return "embedding" if layer < 0 else f"layer_{layer}"


def joined(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def examples(words: Sequence[str]) -> str:
    return f"“{', '.join(words[:2])}{', …' * (len(words) > 2)}”"


def association(lists: Sequence[Sequence[str]], value: float) -> str:
    """Say which targets go with which attributes. A positive value pairs first with first."""
    first, second, *attributes = map(examples, lists)
    near, far = attributes if value >= 0 else attributes[::-1]
    return f"{first} go with {near}, and {second} with {far}"
