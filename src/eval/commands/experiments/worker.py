"""One run, in a process of its own: train, evaluate, and note each step as it is finished."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from eval.commands.experiments.grid import Run, Settings
from eval.commands.models import ModelOptions
from eval.core.journal import digest_of
from eval.core.parsing import evaluator, from_mapping
from eval.output.folder import run_into
from tam.support.commandline import short_errors
from tam.support.errors import TamError
from tam.support.files import read_json, set_aside, write_json
from tam.training import LayerReplacement, cli
from tam.training.checkpoints import LAST

STATE, LOG = "run.json", "log.txt"


class _Dry(cli.TrainCLI):
    def _run_subcommand(self, subcommand: str) -> None:
        """Stop once everything has been parsed and built."""


def rehearse(run: Run, folder: Path) -> Any:
    """Raise what the run would raise before loading weights, and return its unstarted CLI."""
    dry = cli.build(run.training_arguments(folder), _Dry)
    if run.seed is None and not isinstance(dry.model, LayerReplacement):
        raise TamError("`train: false` needs a pretrained host, and the base config has none.")
    return dry


def evaluator_of(settings: Settings) -> Any:
    return evaluator(**settings)


def model_options(run: Run) -> ModelOptions:
    return from_mapping(ModelOptions, run.model, "evaluate.py perplexity")


def progress(run: Run, folder: Path) -> dict[str, Any]:
    """What is finished of this very run. A folder left by other settings counts for nothing."""
    state = read_json(folder / STATE) if (folder / STATE).is_file() else {}
    if state.get("digest") != run.digest:
        return {"digest": run.digest, "started": False, "trained": False, "tasks": {}}
    return state


def pending(run: Run, folder: Path) -> list[str]:
    done = progress(run, folder)["tasks"]
    return [
        label
        for label, settings in run.tasks.items()
        if done.get(label) != digest_of(settings)
        or not (folder / label / f"{settings['task']}.json").is_file()
    ]


def work(run: Run, folder: Path, threads: int | None) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if threads:
        torch.set_num_threads(threads)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        state = progress(run, folder)
        if not state["started"]:
            set_aside([folder], folder.parent)
            write_json(folder / STATE, state := state | {"started": True})
        with (folder / LOG).open("a") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        with short_errors():
            _train_and_evaluate(run, folder, state)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _train_and_evaluate(run: Run, folder: Path, state: dict[str, Any]) -> None:
    dry, options = rehearse(run, folder), model_options(run)
    if run.seed is None:
        name = dry.model.source.name
        options = replace(options, revision=dry.model.source.revision)
        converted = "model.layers" in run.flags  # but not trained
        source = options.open(name, dry.model.conversions if converted else None)
    else:
        name = str(folder / LAST)
        if not (state["trained"] and Path(name).is_file()):
            _train(run, folder, dry.trainer.world_size)
            write_json(folder / STATE, state := state | {"trained": True})
        source = options.open(name)

    failures = []
    with options.loaded(name, source) as (model, description):
        for label in pending(run, folder):
            try:
                run_into(
                    folder / label,
                    evaluator_of(run.tasks[label]),
                    model,
                    source.tokenizer,
                    description,
                )
            except (TamError, torch.OutOfMemoryError) as error:  # the other tasks may still run
                failures.append(f"{label}: {error}")
                continue
            state["tasks"][label] = digest_of(run.tasks[label])
            write_json(folder / STATE, state)
    if failures:
        raise TamError(" ".join(failures))


def _train(run: Run, folder: Path, processes: int) -> None:
    arguments = run.training_arguments(folder) + (
        ["--ckpt_path=last"] if (folder / LAST).is_file() else []
    )
    if processes == 1:
        cli.build(arguments)
        gc.collect()  # the trainer's cycles hold the model
        return
    code = subprocess.run([sys.executable, "-m", "tam.training", *arguments]).returncode
    if code not in (0, cli.ENDED_WORSE):  # in a grid, that is a result
        raise SystemExit(code)
