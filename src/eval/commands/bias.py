"""`evaluate.py bias`: show whether the bias methods' results agree, and what sfc removes."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path

import numpy as np

from eval.base import Table
from eval.bias.agreement import Map, agreement, strongest
from eval.bias.sfc.view import outcomes_table
from eval.commands.settings import BiasSettings
from eval.core.naming import name_of
from eval.core.results import Saved, read_results
from eval.output import plots
from eval.output.report import formats
from eval.output.report.formats import Block, Heading, Picture
from eval.output.tables import show
from tam.support.errors import TamError
from tam.support.files import write_json, write_text

FORMAT_VERSION = 1
MAPS = {"cma": "nie", "eap": "by_head", "atlas": "by_head"}  # in each result's details
MEANINGS = (
    "Strength is the size of a head's indirect effect in cma, of its edges' summed score in eap, "
    "and its attention to the favoured entity in atlas."
)
CHANCE = (
    "p is the chance of as many if one list were drawn at random: anywhere, or with as many heads "
    "in each layer as it has. Methods that were given other prompts need not agree."
)


class Bias(BiasSettings):
    def main(self) -> None:
        results = self._results()
        maps = {
            task: np.abs(results[task].document["details"][key])
            for task, key in MAPS.items()
            if task in results and key in results[task].document["details"]
        }
        if len(maps) < 2:
            raise TamError(
                f"bias needs each head's score from two or more of {', '.join(MAPS)}, and has it "
                f"from {', '.join(maps) or 'none'}. Run them with one --out, and cma with --heads."
            )
        found = {
            f"{a} and {b}": agreement(maps[a], maps[b], self.top_heads, self.top_layers)
            for a, b in combinations(maps, 2)
        }
        rows = [(pair, *row) for pair, own in found.items() for row in own.rows()]
        columns = ("methods", "among the strongest", "shared", "by chance", "p")
        ranks = "; ".join(f"{pair} {own.rank_correlation:.2f}" for pair, own in found.items())
        note = f"{CHANCE} Rank correlation over all heads: {ranks}."
        tables = [self._strongest(maps), Table("Do the methods agree?", columns, rows, note)]
        if sfc := results.get("sfc"):
            tables.append(outcomes_table(sfc.metrics, sfc.document["n"], sfc.document["details"]))
        show(tables)

        out, model = Path(self.out or self.folders[0]), results[min(maps)].document["model"]
        title = Heading(1, f"Where is the bias of {name_of(model)}?")
        write_text(out / "bias.html", formats.html([title, *tables, *_pictures(maps)]))
        facts = {pair: own.record() for pair, own in found.items()}
        write_json(out / "bias.json", {"format_version": FORMAT_VERSION, "agreement": facts})
        print(f"\nSaved {out / 'bias.html'} and bias.json")

    def _results(self) -> dict[str, Saved]:
        results: dict[str, Saved] = {}
        for folder in self.folders:
            for task, saved in read_results(Path(folder)).items():
                if task in (*MAPS, "sfc") and results.setdefault(task, saved) is not saved:
                    raise TamError(f"Both {results[task].path} and {saved.path} are of {task}.")
        for one, other in combinations(results.values(), 2):
            ours, theirs = one.document["model"], other.document["model"]
            if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
                raise TamError(
                    f"{one.path} and {other.path} are of different models: they differ in "
                    f"{', '.join(changed)}. Run both with the same --model."
                )
        return results

    def _strongest(self, maps: Mapping[str, Map]) -> Table:
        rows = []
        for task, own in maps.items():
            heads = (divmod(at, own.shape[1]) for at in strongest(own, self.top_heads))
            layers = strongest(own.sum(1), self.top_layers)
            rows.append((task, " ".join(f"{a}.{b}" for a, b in heads), " ".join(map(str, layers))))
        return Table("The strongest first", ("method", "layer.head", "layers"), rows, MEANINGS)


def _pictures(maps: Mapping[str, Map]) -> Iterator[Block]:
    for task, own in maps.items():
        axes = ("head", range(own.shape[1])), ("layer", range(own.shape[0]))
        yield Picture(task, plots.heatmap(own, f"Each head in {task}", *axes, "strength"))
