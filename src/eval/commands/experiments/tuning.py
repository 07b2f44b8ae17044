"""Choosing each experiment's settings among the same candidates, by held-out text alone."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from eval.commands.experiments.grid import Run
from eval.core.summary import TrialSummary, chosen_of
from tam.support.errors import TamError


def outcomes(trials: Iterable[Run], out: Path) -> dict[str, dict[str, TrialSummary]]:
    """Return each candidate's outcome, for the experiments whose trials have all finished."""
    by_experiment: dict[str, list[Run]] = {}
    for trial in trials:
        by_experiment.setdefault(trial.experiment, []).append(trial)
    return {
        name: _judged(own, out)
        for name, own in by_experiment.items()
        if not any(trial.is_pending(out / trial.folder) for trial in own)
    }


def _judged(trials: list[Run], out: Path) -> dict[str, TrialSummary]:
    scores = [trial.progress(out / trial.folder)["held_out"] for trial in trials]
    if len({score["digest"] for score in scores}) > 1:
        raise TamError(
            f"The trials of {trials[0].experiment} differ in their held-out text, their loss or "
            "their precision, so their scores do not compare. Take those out of tune.candidates."
        )
    best = min(scores, key=lambda score: score["objective"])  # of equals, the first
    return {
        str(trial.candidate): TrialSummary(
            flags=trial.candidate_flags, objective=score["objective"], chosen=score is best
        )
        for trial, score in zip(trials, scores, strict=True)
    }


def tuned(runs: Iterable[Run], trials: list[Run], out: Path) -> list[Run]:
    """Give each run its experiment's best candidate. One that has none yet stays `undecided`."""
    chosen = {name: own[chosen_of(own)]["flags"] for name, own in outcomes(trials, out).items()}
    return [
        replace(run, flags=run.flags | chosen[run.experiment], undecided=False)
        if run.experiment in chosen
        else run
        for run in runs
    ]
