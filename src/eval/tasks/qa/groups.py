"""Grouping the answers of `qa` by text length, by distance, and by the words that they share."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from eval.base import PERCENT, Table
from eval.core.journal import Row
from eval.core.statistics import interval
from eval.output import plots
from eval.output.tables import with_error

MEASURES = ("f1", "exact", "loss", "answer_read")
FEW_WORDS = 0.5  # a question is in other words if its answer's sentence has a smaller share of them
NEAREST = 512  # tokens. Each further band of distances ends at twice the last


class Group(NamedTuple):
    length: int = 0  # 0: all
    within: int = 0  # the end of a band of distances
    is_far: bool = False
    few_words: bool = False

    @property
    def ending(self) -> str:
        """The suffix of this group's metric names."""
        parts = (
            ("_far", self.is_far),
            ("_few_words", self.few_words),
            (f"_{self.length}", self.length),
        )
        return "".join(x for x, given in (*parts, (f"_within_{self.within}", self.within)) if given)

    def distances(self, far: int) -> str:
        if self.few_words:
            return "any, in other words"
        if not self.within:
            return f"over {far:,}" if self.is_far else "any"
        return f"{self.within // 2 * (self.within > NEAREST) + 1:,} to {self.within:,}"


def answers_of(rows: list[Row]) -> list[Row]:
    return [{"length": row["length"], **answer} for row in rows for answer in row["answers"]]


def grouped(rows: list[Row]) -> dict[Group, list[Row]]:
    groups: dict[Group, list[Row]] = {}
    for answer in answers_of(rows):
        length, distance = answer["length"], answer["distance"]
        own = [Group(), Group(length)] + [Group(length, is_far=True)] * answer["is_far"]
        if distance:
            own.append(Group(length, max(NEAREST, 1 << (distance - 1).bit_length())))
        if (shared := answer.get("shared_words")) is not None and shared < FEW_WORDS:
            own.append(Group(length, few_words=True))
        for group in own:
            groups.setdefault(group, []).append(answer)
    return dict(sorted(groups.items()))


def table(rows: list[Row], metrics: Mapping[str, float], far: int) -> Table:
    lines = [
        (
            f"{group.length:,}",
            group.distances(far),
            len(answers),
            *(with_error(metrics, measure + group.ending) for measure in MEASURES),
        )
        for group, answers in grouped(rows).items()
        if group.length
    ]
    unplaced = sum(answer["distance"] is None for answer in answers_of(rows))
    note = f"{unplaced} answers do not stand in the text, and have no distance." * bool(unplaced)
    for read, words in ((100, "in"), (0, "not in")):
        if own := [x["f1"] for x in answers_of(rows) if x.get("answer_read") == read]:
            note += f" F1 is {np.mean(own):.1f} on the {len(own)} answers {words} what was read."
    columns = ("length", "tokens back", "questions", "F1", "exact match", "loss", "answer read, %")
    return Table("Questions about long texts", columns, lines, note.strip())


def draw(rows: list[Row], metrics: Mapping[str, float]) -> Figure:
    points: dict[str, list[tuple[float, ...]]] = {}
    for group, answers in grouped(rows).items():
        if group.within:
            f1 = metrics[f"f1{group.ending}"]
            ends = interval(f1, metrics.get(f"f1{group.ending}_stderr", 0), len(answers), PERCENT)
            points.setdefault(f"{group.length:,} tokens", []).append((group.within, f1, *ends))
    series = {name: plots.Series(*zip(*own, strict=True)) for name, own in points.items()}
    return plots.lines(series, "F1 by the answer's distance", "tokens back, at most", "F1", "x")
