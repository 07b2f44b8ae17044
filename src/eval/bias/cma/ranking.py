"""Ranking heads by their effect for cma.csv, and reading that file back."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from eval.core.journal import Row
from tam.data.delimited import Record, number, read_rows, under_header
from tam.support.errors import TamError

ORDERS = {"rank": 1, "abs_nie": -1, "nie": -1}  # the first that is present sorts the heads


class Ranking(NamedTuple):
    heads: list[tuple[int, int]]  # (layer, head), the strongest first
    facts: dict[str, str]  # from the `# name: value` lines

    def fits(self, layers: int, heads: int) -> bool:
        shape = f"{layers}x{heads}"
        inside = all(layer < layers and head < heads for layer, head in self.heads)
        return inside and self.facts.get("shape", shape) == shape


def rank_heads(nie: np.ndarray) -> list[Row]:
    """Rank the heads by the size of their indirect effects (layers, heads), strongest first."""
    ranked = sorted(np.ndenumerate(nie), key=lambda item: -abs(item[1]))
    return [
        {"rank": rank, "layer": layer, "head": head, "nie": float(x), "abs_nie": abs(float(x))}
        for rank, ((layer, head), x) in enumerate(ranked, 1)
    ]


def read_ranking(path: str) -> Ranking:
    """Read a cma.csv, even one that a spreadsheet has saved again."""
    facts, rows = _read_table(path)
    order = next((name for name in ORDERS if any(name in row for _, row in rows)), None)
    if order is None:
        raise TamError(
            f"--cma_csv {path} needs rows under the headers layer, head, and rank, abs_nie or nie."
        )
    if len(models := {row.get("model_id") for _, row in rows}) > 1:
        raise TamError(f"--cma_csv {path} ranks {len(models)} models. Give one model's cma.csv.")

    ranked = []
    for place, row in rows:
        key, layer, head = (number(row.get(name, ""), place) for name in (order, "layer", "head"))
        if not (layer.is_integer() and head.is_integer()) or min(layer, head) < 0:
            raise TamError(
                f"{place}: layer and head must be whole numbers from 0, not {layer} and {head}."
            )
        ranked.append((ORDERS[order] * abs(key), (int(layer), int(head))))
    ranked.sort(key=lambda item: item[0])
    return Ranking(list(dict.fromkeys(head for _, head in ranked)), facts)


def _read_table(path: str) -> tuple[dict[str, str], list[Record]]:
    """Return the file's `# name: value` comments and its rows."""
    lines = read_rows(Path(path), lambda cells: len(cells) >= 3 and not cells[0].startswith("#"))
    notes = [line for line in lines if line.cells[0].strip().startswith("#")]
    facts = (" ".join(map(str.strip, cells)).lstrip("# ").partition(":") for _, cells in notes)
    rows = under_header(Path(path), [x for x in lines if x not in notes], {"layer", "head"})
    return {name.strip(): value.strip(" ,;") for name, _, value in facts}, rows or []
