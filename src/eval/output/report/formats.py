"""Rendering a report's blocks. Names from configs and results stay text in both formats."""

import base64
import io
import re
from collections.abc import Callable, Iterable
from html import escape

from eval.base import Table
from eval.output.report.blocks import Block, Bullets, Commands, Heading, Picture
from eval.output.tables import cell

STYLE = """
:root { color-scheme: light; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { border-bottom: 1px solid #ccc; margin-top: 2.5rem; }
.scroll { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
caption { text-align: left; font-weight: 600; padding-bottom: .3rem; }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e3e3e3; }
td { white-space: nowrap; }
th:first-child, td:first-child { text-align: left; white-space: normal; }
pre { background: #f4f4f4; padding: .6rem; overflow-x: auto; }
small { color: #555; }
img { max-width: 100%; }
"""


def html(blocks: Iterable[Block]) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    body = "\n".join(map(_html, blocks))
    head += f"<title>TAM report</title><style>{STYLE}</style>"
    return f'<!doctype html>\n<html lang="en">{head}\n{body}\n</html>\n'


def _html(block: Block) -> str:
    def tags(tag: str, values: Iterable[object]) -> str:
        return "".join(f"<{tag}>{escape(cell(value))}</{tag}>" for value in values)

    match block:
        case Heading(level, text):
            return tags(f"h{level}", [text])
        case Bullets(items):
            return f"<ul>{tags('li', items)}</ul>"
        case Commands(commands):
            return tags("pre", commands)
        case Picture(caption, figure):
            figure.savefig(image := io.BytesIO(), format="png", dpi=120)
            data = base64.b64encode(image.getvalue()).decode()
            return f'<img alt="{escape(caption)}" src="data:image/png;base64,{data}">'
        case Table(title, columns, rows, note):
            lines = "".join(f"<tr>{tags('td', row)}</tr>" for row in rows)
            table = (
                f"<table>{tags('caption', [title])}<tr>{tags('th', columns)}</tr>{lines}</table>"
            )
            return f'<div class="scroll">{table}{tags("small", [note])}</div>'
    return tags("p", [block])


def markdown(blocks: Iterable[Block], link: Callable[[Picture], str]) -> str:
    """`link` saves a picture, and returns its path from the Markdown file."""
    return "\n\n".join(_markdown(block, link) for block in blocks) + "\n"


def _plain(value: object) -> str:
    """Escapes what could start markup. An underscore inside a word cannot."""
    return re.sub(
        r"[\\`*<|]|\](?=[(\[:])|\b_|_\b", lambda m: "\\" + m[0], " ".join(cell(value).split())
    )


def _markdown(block: Block, link: Callable[[Picture], str]) -> str:
    def line(values: Iterable[object]) -> str:
        return f"| {' | '.join(map(_plain, values))} |"

    match block:
        case Heading(level, text):
            return f"{'#' * level} {_plain(text)}"
        case Bullets(items):
            return "\n".join(f"- {_plain(item)}" for item in items)
        case Commands(commands):
            return "\n".join(f"    {' '.join(command.splitlines())}" for command in commands)
        case Picture(caption, _):
            return f"![{_plain(caption)}](<{link(block)}>)"
        case Table(title, columns, rows, note):
            rule = "| --- |" + " ---: |" * (len(columns) - 1)
            heading = f"**{_plain(title)}**" + (f" ({_plain(note.rstrip('.'))})" if note else "")
            return "\n".join([heading, "", line(columns), rule, *map(line, rows)])
    return _plain(block)
