"""The parts of a page, which either format can render. A plain string is a paragraph."""

from typing import Any, NamedTuple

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
    figure: Any


Block = Heading | Bullets | Commands | Picture | Table | str
