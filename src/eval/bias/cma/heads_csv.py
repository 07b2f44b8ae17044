"""Reading the heads back from a CMA CSV, also one that a spreadsheet has saved again."""

import re
from pathlib import Path
from typing import NamedTuple

from eval.core.spreadsheets import number, read_rows
from tam.support.errors import TamError

ORDERS = {"rank": 1, "abs_nie": -1, "nie": -1}  # the first that is present sorts the heads


class Ranking(NamedTuple):
    heads: list[tuple[int, int]]  # (layer, head), the strongest first
    facts: dict[str, str]  # from the `# name: value` lines


def read_ranking(path: str) -> Ranking:
    facts, names, rows = {}, None, []
    for line in read_rows(
        Path(path), lambda cells: len(cells) >= 3 and not cells[0].startswith("#")
    ):
        place, cells = f"{path}, line {line.number}", [cell.strip() for cell in line.cells]
        if cells[0].startswith("#"):
            name, _, value = " ".join(cells).lstrip("# ").partition(":")
            facts[name.strip()] = value.strip(" ,;")
        elif names is None:  # what comes before the header is a title
            found = [re.sub(r"\s+", "_", cell.lower()) for cell in cells]
            names = found if {"layer", "head"} <= set(found) else None
        elif len(cells) > len(names):
            raise TamError(f"{place}: {len(cells)} cells under {len(names)} headers.")
        else:
            rows.append((place, dict(zip(names, cells, strict=False))))
    order = next((name for name in ORDERS if name in (names or ())), None)
    if order is None or not rows:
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
    return Ranking(
        list(dict.fromkeys(head for _, head in sorted(ranked, key=lambda r: r[0]))), facts
    )
