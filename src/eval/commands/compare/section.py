"""One part of a comparison, before it is printed or drawn."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from eval.base import Table


@dataclass
class Section:
    tables: list[Table] = field(default_factory=list)
    figures: dict[str, Callable[[], Figure]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # for compare.json

    def add(self, other: "Section") -> None:
        self.tables += other.tables
        self.figures |= other.figures
        self.facts |= other.facts
