"""`evaluate.py benchmark`: each backend beside ordinary attention and the dense mask."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from matplotlib.figure import Figure as Plot
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Evaluator, Result, Table
from eval.commands.benchmark.cases import CONTENDERS, Case, Mode, contender, timed_call
from eval.commands.benchmark.targets import BASE, DECODING_BOUND, TARGETS, Figure
from eval.commands.models import ModelOptions
from eval.commands.task import print_result
from eval.core import measure
from eval.core.journal import Journal, Row, digest_of
from eval.output.folder import run_into
from eval.output.plots import make_logarithmic
from eval.output.tables import cell
from eval.tasks.speed import Speed
from tam.attention.config import Layout, platter_width
from tam.models.precision import pick_device, pick_dtype
from tam.support.errors import TamError, check_whole

SMALL = Case(batch=8, length=256, depth=2)
MEASURES = ("ms_per_iter", "seqs_per_sec", "tokens_per_sec", "peak_memory_mb")


@dataclass(kw_only=True)
class Benchmark(Evaluator):
    """Time and memory of the attention alone. With --model, its generation speed too.

    The sweep starts from batch 1, 2,048 tokens, 8 heads of 64 and depth 4, and varies one thing at
    a time. Batch 8, 256 tokens and depth 2 always comes first.

    Args:
        suite: The sweep, the project's speed targets, or all.
        lengths: Lengths to sweep.
        depths: Depths to sweep.
        windows: Line windows to sweep.
        layouts: Layouts to sweep.
        modes: What to time. decode is one token against a full cache.
        repeats: Timed turns of each contender.
        out: Folder for the result files.
        limit: Sweep only the first so many cases, and skip the targets.
    """

    suite: Literal["all", "sweep", "targets"] = "all"
    lengths: list[int] = field(default_factory=lambda: [512, 1024, 2048])
    depths: list[int] = field(default_factory=lambda: [1, 2, 4, 8])
    windows: list[int] = field(default_factory=lambda: [128, 512])
    layouts: list[Layout] = field(default_factory=lambda: ["heads", "channels"])
    modes: list[Mode] = field(default_factory=lambda: list(get_args(Mode)))
    repeats: int = 5
    out: str = "results/benchmark"

    task = "benchmark"
    takes_model = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_counts("repeats")
        for name in ("lengths", "windows"):
            for value in getattr(self, name):
                check_whole(f"--{name}", value)
        for depth in self.depths:
            platter_width(replace(BASE, depth=depth).config(), BASE.heads, BASE.head_width)

    def main(self, options: ModelOptions) -> None:
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device)
        run = partial(run_into, Path(self.out), self, resumable=False, device=self.device)
        if not options.model:
            return print_result(Path(self.out), *run(None, None, None))
        source = options.open(options.single())
        with options.loaded(options.single(), source) as (model, description):
            print_result(Path(self.out), *run(model, source.tokenizer, description))

    def sweeps(self) -> dict[str, list[Case]]:
        axes = {
            "length": self.lengths,
            "depth": self.depths,
            "window": self.windows,
            "layout": self.layouts,
        }
        return {axis: [replace(BASE, **{axis: v}) for v in values] for axis, values in axes.items()}  # type: ignore[attr-defined]

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, journal: Journal
    ) -> Result:
        swept = [SMALL, *(case for cases in self.sweeps().values() for case in cases)]
        swept = list(dict.fromkeys(swept))[: self.limit] if self.suite != "targets" else []
        races = {
            f"{case.name}/{mode}": [Figure(case, mode, name) for name in CONTENDERS]
            for case in swept
            for mode in self.modes
        }
        targets = TARGETS if self.suite != "sweep" and self.limit is None else ()
        # A ratio's two sides run in a race of their own, so that they share the machine's mood.
        races |= {t.name: [f for f in (t.numerator, t.denominator) if f] for t in targets}
        names = {name: name for name in races}
        with torch.enable_grad():
            samples = journal.rows(
                names, lambda batch: [self._race(races[batch[0]])], label="Races"
            )
        by_race = {sample["id"]: sample["rows"] for sample in samples}
        rows = [row for name in races if "/" in name for row in by_race[name]]

        result = Result(
            metrics={}, n=len(samples), data=digest_of(names), samples=samples, tables=[]
        )
        result.resolved = {"dtype": str(self.dtype).removeprefix("torch.")}
        if rows:
            self._add_sweep(result, rows)
        outcomes = [_outcome(target, by_race[target.name]) for target in targets]
        if targets:
            outcomes.append(self._matmul_share(by_race["forward_cost"][0]))
        if model is not None:
            outcomes += _generation(model, tokenizer)
        if outcomes:
            result.metrics |= {f"target/{o[0]}": o[2] for o in outcomes if o[2] is not None}
            table = Table(
                "Targets", ("measure", "measured", "target", "met"), [o[1:] for o in outcomes]
            )
            result.tables = [*(result.tables or []), table]
        return result

    def _race(self, figures: list[Figure]) -> Row:
        rows, calls = [], {}
        for index, (case, mode, name, _) in enumerate(figures):
            rows.append(row := {"case": case.name, **asdict(case), "mode": mode, "contender": name})
            inputs = case.inputs(mode, self.device, self.dtype)
            try:
                calls[str(index)] = timed_call(contender(name, case, inputs[0]), inputs, mode)
            except TamError as reason:
                row["unavailable"] = str(reason)
        timed = figures[0].measure == "ms_per_iter"
        for key, samples in measure.race(calls if timed else {}, self.device, self.repeats).items():
            (case, mode, *_), (low, median, high) = figures[int(key)], measure.quartiles(samples)
            rows[int(key)] |= {
                "ms_per_iter": 1000 * median,
                "ms_quartiles": [1000 * low, 1000 * high],
                "seqs_per_sec": case.batch / median,
                "tokens_per_sec": case.batch * (1 if mode == "decode" else case.length) / median,
            }
        for key, call in calls.items():
            rows[int(key)]["peak_memory_mb"] = measure.peak_megabytes(call, self.device)
        return {"rows": rows}

    def _add_sweep(self, result: Result, rows: list[Row]) -> None:
        ran = [row for row in rows if "unavailable" not in row]
        first = next(row for row in ran if row["contender"] == "sdpa")
        result.metrics |= {name: first[name] for name in MEASURES if first[name] is not None}
        for row in ran:
            prefix = f"{row['case']}/{row['mode']}/{row['contender']}"
            result.metrics |= {f"{prefix}/{m}": row[m] for m in MEASURES if row[m] is not None}
        reasons = {f"{r['contender']}: {r['unavailable']}": None for r in rows if r not in ran}
        lines = [
            (r["case"], r["mode"], r["contender"], r["ms_per_iter"],
             " to ".join(map(cell, r["ms_quartiles"])), *(r[m] for m in MEASURES[1:]))
            for r in ran
        ]  # fmt: skip
        columns = ("case", "mode", "contender", MEASURES[0], "quartiles", *MEASURES[1:])
        note = "\n".join(f"Unavailable: {reason}" for reason in reasons)
        result.tables = [Table("Medians", columns, lines, note)]
        result.details = {"rows": rows, "unavailable": list(reasons)}
        result.figures["benchmark"] = partial(_draw, self.sweeps(), self.modes, ran)

    def _matmul_share(self, row: Row) -> tuple[Any, ...]:
        size = 2048 if self.device.type == "cpu" else 8192
        matrix = torch.randn(size, size).to(self.device, self.dtype)
        samples = measure.race({"": lambda: matrix @ matrix}, self.device, self.repeats)[""]
        rate = 2 * size**3 / measure.quartiles(samples)[1]
        pairs = BASE.depth * BASE.heads * BASE.length * (BASE.length + 1) / 2
        share = 4 * BASE.head_width * pairs / (row["ms_per_iter"] / 1000) / rate
        text = f"Forward, share of the matmul rate ({rate / 1e9:,.0f} GFLOP/s)"
        return "matmul_share", text, share, None, None


def _outcome(target: Any, rows: list[Row]) -> tuple[Any, ...]:
    figures = [target.numerator, target.denominator]
    value = target.value(lambda figure: rows[figures.index(figure)].get(figure.measure))
    met = value is not None and (
        value >= target.bound if target.sense == "≥" else value <= target.bound
    )
    verdict = None if value is None else "yes" if met else "no"
    return target.name, target.text, value, f"{target.sense} {target.bound:g}", verdict


def _generation(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> list[tuple[Any, ...]]:
    metrics = Speed().run(model, tokenizer).metrics
    lines = [
        (
            "decode_tokens_per_sec",
            "Generation, tokens per second",
            metrics["decode_tokens_per_sec"],
            None,
            None,
        )
    ]
    if (ratio := metrics.get("decode_ratio")) is None:
        return lines
    text, met = "Generation, share of the untouched model's speed", ratio >= DECODING_BOUND
    return [*lines, ("decode_ratio", text, ratio, f"≥ {DECODING_BOUND}", "yes" if met else "no")]


def _draw(sweeps: dict[str, list[Case]], modes: list[Mode], rows: list[Row]) -> Plot:
    columns = {"batch 8, 256 tokens: depth": [SMALL], **sweeps}
    figure = Plot(figsize=(3 * len(columns), 2.6 * len(modes) + 0.6), layout="constrained")
    grid, handles = figure.subplots(len(modes), len(columns), squeeze=False), {}
    for panels, mode in zip(grid, modes, strict=True):
        panels[0].set_ylabel(f"{mode}, ms")
        for axes, (axis, cases) in zip(panels, columns.items(), strict=True):
            for colour, name in enumerate(CONTENDERS):
                found = {r["case"]: r for r in rows if (r["mode"], r["contender"]) == (mode, name)}
                points = [(i, found[c.name]) for i, c in enumerate(cases) if c.name in found]
                if points:
                    x, y = [i for i, _ in points], [row["ms_per_iter"] for _, row in points]
                    (handles[name],) = axes.plot(x, y, marker="o", color=f"C{colour}")
                    low, high = zip(*(row["ms_quartiles"] for _, row in points), strict=True)
                    axes.vlines(x, low, high, color=f"C{colour}")
                    make_logarithmic(axes, "y")
            axes.set_xticks(range(len(cases)), [getattr(c, axis.split()[-1]) for c in cases])
            axes.set_xlabel(axis)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=5, frameon=False)
    return figure
