"""Timing contenders against each other, into one row for each."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Literal, NamedTuple

import torch

from eval.commands.benchmark.cases import Case, contender, timed_call
from eval.commands.benchmark.settings import Mode
from eval.core import measure
from eval.core.journal import Row
from tam.support.errors import TamError


class Entrant(NamedTuple):
    case: Case
    mode: Mode
    contender: str
    measure: Literal["ms_per_iter", "peak_memory_mb"] = "ms_per_iter"


def race(
    entrants: Sequence[Entrant], device: torch.device, dtype: torch.dtype, repeats: int
) -> list[Row]:
    """The row of a contender that cannot run here holds the reason, as `unavailable`."""
    rows: list[Row] = []
    calls = {}
    for index, (case, mode, name, _) in enumerate(entrants):
        rows.append({"case": case.name, **asdict(case), "mode": mode, "contender": name})
        inputs = case.inputs(mode, device, dtype)
        try:
            calls[index] = timed_call(contender(name, case, inputs[0]), inputs, mode)
        except TamError as reason:
            rows[index]["unavailable"] = str(reason)
    timed = {i: call for i, call in calls.items() if entrants[i].measure == "ms_per_iter"}
    for index, seconds in measure.race(timed, device, repeats).items():
        rows[index] |= _rates(entrants[index], seconds)
    for index, call in calls.items():
        rows[index]["peak_memory_mb"] = measure.peak_megabytes(call, device)
    return rows


def _rates(entrant: Entrant, seconds: list[float]) -> Row:
    case, (low, median, high) = entrant.case, measure.quartiles(seconds)
    return {
        "ms_per_iter": 1000 * median,
        "ms_quartiles": [1000 * low, 1000 * high],
        "seqs_per_sec": case.batch / median,
        "tokens_per_sec": case.batch * (1 if entrant.mode == "decode" else case.length) / median,
    }
