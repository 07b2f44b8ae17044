"""Tiny training runs and evaluations through the two command lines."""

import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from eval import cli as eval_cli
from tam.training import cli as train_cli

ROOT = Path(__file__).parents[1]
ON_THE_RING = ["--layers", "all", "--torus.depth", 1, "--torus.lambda_distance", 0]


def config(folder, host, text, model=None, data=None, **trainer):
    """Write a config of three steps of each phase, and return its path."""
    content = {
        "model": {
            "class_path": "tam.training.LayerReplacement",
            "init_args": {
                "host": host,
                "layers": [0, 1],
                "torus": {"depth": 2, "period": 12},
                "transfer_steps": 3,
                "lm_steps": 3,
                "lm_lr": 1e-3,
                **(model or {}),
            },
        },
        "data": {
            "class_path": "tam.training.TextData",
            "init_args": {"source": text, "seq_len": 24, "validation_windows": 5, **(data or {})},
        },
        "trainer": {
            "accelerator": "cpu",
            "default_root_dir": str(folder),
            "enable_progress_bar": False,
            "log_every_n_steps": 1,
            **trainer,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "config.yaml").write_text(yaml.safe_dump(content))
    return str(path)


def extension_config(folder, host, text, **trainer):
    """Three steps choose a quarter of the heads, and four calibrate them. A text lasts for two."""
    path = Path(config(folder, host, text, **trainer))
    model = {"host": host, "length": 900, "far_share": 0.25, "select_steps": 3, "steps": 4}
    content = yaml.safe_load(path.read_text()) | {
        "model": {"class_path": "tam.training.ContextExtension", "init_args": model},
        "data": {
            "class_path": "tam.training.LongTextData",
            "init_args": {"source": text, "steps_per_text": 2},
        },
    }
    path.write_text(yaml.safe_dump(content))
    return str(path)


def callback(task, every_n_steps=None, **settings):
    arguments = {"task": task, "settings": settings, "every_n_steps": every_n_steps}
    return {"class_path": "eval.EvaluatorCallback", "init_args": arguments}


def fit(config, *flags):
    return train_cli.build(["fit", "--config", str(config), *map(str, flags)])


def weights(folder):
    return torch.load(Path(folder) / "last.ckpt", weights_only=True)["state_dict"]


def events(folder, version=0):
    return EventAccumulator(str(Path(folder) / f"tensorboard/version_{version}")).Reload()


def scalars(folder, tag, version=0):
    return {event.step: event.value for event in events(folder, version).Scalars(tag)}


def evaluate(task, out, *flags):
    """Run a task in this process, and return its result file."""
    eval_cli.main([task, *map(str, flags), "--out", str(out)])
    return json.loads((Path(out) / f"{task}.json").read_text())


def samples(task, out):
    lines = (Path(out) / f"{task}.samples.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def python(*args, **options):
    """Run Python in a new process, from the project's root."""
    command = [sys.executable, *map(str, args)]
    options = {"cwd": ROOT, "timeout": 300, "stdin": subprocess.DEVNULL, **options}
    return subprocess.run(command, capture_output=True, text=True, **options)


def forked(*args, ranks=1):
    """Like `python`, for a script or -c, from a process that has done the slow imports.

    With several `ranks`, as a launcher would start them. Returns the first that failed, or rank 0.
    """
    multiprocessing.set_forkserver_preload(["eval.commands.experiments.worker"])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free.getsockname()[1],
            "WORLD_SIZE": ranks,
        }
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(rank)) for rank in range(ranks)], []
        for rank, log in enumerate(logs):
            own = group | {"LOCAL_RANK": rank} if ranks > 1 else {}
            environment = {**os.environ, **{name: str(value) for name, value in own.items()}}
            arguments = (list(map(str, args)), environment, log)
            processes.append(
                multiprocessing.get_context("forkserver").Process(target=_run, args=arguments)
            )
            processes[-1].start()
        for process in processes:
            process.join(300)
            process.kill()
            process.join()
        rank = next((rank for rank, process in enumerate(processes) if process.exitcode), 0)
        printed = logs[rank].read_text()
        return subprocess.CompletedProcess(args, processes[rank].exitcode, printed, printed)


def _run(args, environment, log):
    os.environ.update(environment)
    os.chdir(ROOT)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        exec(args[1], {"__name__": "__main__"})
    else:
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")


def check(process):
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout
