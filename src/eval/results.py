"""Result files: running an evaluator into a folder, and reading such a folder back."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock, Timeout

import tam
from eval.base import Evaluator, Result
from eval.journal import Journal, Row, digest_of, rank_and_world
from eval.plots import save_figure
from eval.tabular import to_csv
from tam.errors import TamError
from tam.files import check_format, read_json, read_jsonl, set_aside, write_json, write_text
from tam.hosts.fingerprint import digest
from tam.hosts.replace import conversions, to_primitives
from tam.hosts.scratch import ToroidalLM

FORMAT_VERSION = 1
COSMETIC = ("verbose",)  # settings that cannot change a row


def describe(model: Any, source: str, *, tuned: bool, **more: Any) -> dict[str, Any]:
    """The `model` entry of a result file."""
    layers = model.torus_settings() if isinstance(model, ToroidalLM) else conversions(model)
    return {
        "source": source,
        "type": "fine-tuned" if tuned or layers else "base",
        "revision": getattr(model.config, "_commit_hash", None),
        "layers": to_primitives(layers),
        "dtype": str(model.get_input_embeddings().weight.dtype).removeprefix("torch."),
        **more,
    }


def run_into(
    folder: Path,
    evaluator: Evaluator,
    model: Any,
    tokenizer: Any,
    description: dict[str, Any] | None,
    *,
    resumable: bool = True,
    quiet: bool = False,
    device: torch.device | None = None,
) -> tuple[Result, dict[str, Any]]:
    """Evaluate, and write `TASK.json`, `TASK.samples.jsonl` and the task's other files."""
    task, settings = evaluator.task, asdict(evaluator)
    device = device or (torch.device("cpu") if model is None else model.device)
    run_key = _run_key(model, description, settings) if resumable else os.urandom(8).hex()
    with _locked(folder, task):
        earlier = _earlier_result(folder / f"{task}.json")
        companions = _files_of(folder, task, earlier, settings)
        journal = Journal(
            folder / f"{task}.samples.jsonl", run_key, companions=companions, quiet=quiet
        )
        with _timed(device) as timing:
            result = evaluator.run(model, tokenizer, journal)
        fresh = not journal.reused  # a continued run's time is that of its last part only
        timing["examples_per_second"] = result.n / timing["wall_seconds"] if fresh else None
        if journal.only_repeated():  # nothing was computed, so the first run's timing stands
            timing = earlier.get("timing", timing)
        timing["examples_reused"] = journal.reused
        texts = result.files | _csv_file(task, result, description)
        document = {
            "format_version": FORMAT_VERSION,
            "task": task,
            "model": description,
            "settings": settings | result.resolved,
            "metrics": result.metrics,
            "n": result.n,
            "partial": evaluator.limit is not None,
            "data_digest": result.data,
            "details": result.details,
            "files": [*texts, *(f"{stem}.png" for stem in result.figures)],
            "timing": timing,
            "environment": environment(device, evaluator.seed),
        }
        if rank_and_world()[0] == 0:
            journal.finish(None if result.files_only else result.samples)
            set_aside(_overwritten(folder, texts), folder)
            for name, text in texts.items():
                write_text(folder / name, text)
            for stem, draw in result.figures.items():
                save_figure(draw(), folder / f"{stem}.png")
            if not result.files_only:
                write_json(folder / f"{task}.json", document)  # last: it says that all is there
    return result, document


def _earlier_result(path: Path) -> dict[str, Any]:
    """Empty if the file is absent, or not ours."""
    try:
        document = read_json(path)
    except TamError:
        return {}
    return document if isinstance(document, dict) and document.get("task") == path.stem else {}


def _files_of(
    folder: Path, task: str, earlier: dict[str, Any], settings: dict[str, Any]
) -> list[Path]:
    """An earlier result file and what was written with it, less what this run reads."""
    names = {Path(name).parts[0] for name in earlier.get("files", ())} - {"..", "/"}
    inputs = {Path(value).resolve() for value in settings.values() if isinstance(value, str)}
    paths = (folder / name for name in (f"{task}.json", *names))
    return [path for path in paths if path.resolve() not in inputs]


def _overwritten(folder: Path, texts: dict[str, str]) -> list[Path]:
    """Files in the way that no result file accounts for, such as a dry run's."""
    paths = {folder / name: text.encode() for name, text in texts.items()}
    return [path for path, new in paths.items() if path.is_file() and path.read_bytes() != new]


def _csv_file(task: str, result: Result, description: dict[str, Any] | None) -> dict[str, str]:
    if not result.records:
        return {}
    # An evaluator does not know where its model came from, and leaves these columns for us.
    known = (
        {"model_id": description["source"], "model_type": description["type"]}
        if description
        else {}
    )
    rows = ([known.get(name, value) for name, value in row.items()] for row in result.records)
    text = to_csv(list(result.records[0]), rows, result.csv_comments)
    return {result.csv_name or f"{task}.csv": text}


def _run_key(model: Any, description: dict[str, Any] | None, settings: dict[str, Any]) -> str:
    parts: list[Any] = [tam.__version__, {k: v for k, v in settings.items() if k not in COSMETIC}]
    if model is not None:
        weights = digest(item for item in model.state_dict().items() if torch.is_tensor(item[1]))
        parts += [weights, description, model.config.to_json_string(), model.device.type]
    return digest_of(parts)


@contextmanager
def _locked(folder: Path, task: str) -> Iterator[None]:
    if rank_and_world()[0] > 0:
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f".{task}.lock").acquire(timeout=0)
    except Timeout:
        raise TamError(
            f"Another {task} run is writing to {folder}. Choose another --out."
        ) from None
    except OSError as error:
        raise TamError(f"Cannot write to --out {folder} ({error.strerror}).") from error
    with lock:
        yield


@contextmanager
def _timed(device: torch.device) -> Iterator[dict[str, Any]]:
    timing: dict[str, Any] = {}
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        first.record(torch.cuda.current_stream(device))
    wall, cpu = time.perf_counter(), time.process_time()
    yield timing
    if on_gpu:
        last.record(torch.cuda.current_stream(device))
        last.synchronize()
    timing["wall_seconds"] = time.perf_counter() - wall
    timing["cpu_seconds"] = time.process_time() - cpu
    timing["gpu_seconds"] = first.elapsed_time(last) / 1000 if on_gpu else None
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else _peak_resident_bytes()
    timing["peak_memory_mb"] = peak / 1e6


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def environment(device: torch.device, seed: int) -> dict[str, Any]:
    packages = {name: version(name) for name in ("torch", "transformers", "lightning")}
    return {
        "versions": {"python": platform.python_version(), "tam": tam.__version__, **packages},
        "device": str(device),
        "device_name": _device_name(device),
        "threads": torch.get_num_threads(),
        "processes": rank_and_world()[1],
        "seed": seed,
        "git_commit": _git_commit(),
    }


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _git_commit() -> str | None:
    """The commit of this package, if it runs from its own checkout."""
    root = Path(tam.__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return (
            subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
        )
    except OSError:
        return None


@dataclass
class Saved:
    """One `TASK.json`, read back."""

    path: Path
    document: dict[str, Any]

    @property
    def task(self) -> str:
        return self.document["task"]

    @property
    def metrics(self) -> dict[str, float]:
        return self.document["metrics"]

    @cached_property
    def samples(self) -> list[Row]:
        return [row for _, row in read_jsonl(self.path.with_suffix(".samples.jsonl"))]


def read_results(folder: Path) -> dict[str, Saved]:
    """The finished results in a folder, by task."""
    found = {}
    for path in sorted(folder.glob("*.json")):
        document = read_json(path)
        if isinstance(document, dict) and document.get("task") == path.stem:
            check_format(path, document.get("format_version"), FORMAT_VERSION)
            found[path.stem] = Saved(path, document)
    return found
