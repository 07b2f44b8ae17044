"""The parts of a page, which either format can render. A plain string is a paragraph."""

from typing import NamedTuple

from matplotlib.figure import Figure

from eval.base import Table


class Heading(NamedTuple):
    level: int
    text: str


class Bullets(NamedTuple):
    items: list[str]


class Commands(NamedTuple):
    lines: list[str]


class Picture(NamedTuple):
    caption: str
    figure: Figure


Block = Heading | Bullets | Commands | Picture | Table | str
