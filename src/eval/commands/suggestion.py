"""The evaluation that `train.py fit` suggests at its end. pyproject.toml registers it."""

import shlex
import sys
from pathlib import Path

from lightning.pytorch import LightningModule

from tam.data.corpus import Files, Hub
from tam.data.synthetic import Signal
from tam.training import ContextExtension
from tam.training.batches import WindowData
from tam.training.data import SyntheticData, TextData
from tam.training.extension.data import SQUAD_PARTS
from tam.training.hosted import HostedModule
from tam.training.summary import program

ROOM = 512  # tokens, for the worked examples, a question and its answer


def how_to_evaluate(module: LightningModule, data: WindowData, checkpoint: Path) -> list[str]:
    if isinstance(module, ContextExtension):
        task, *flags = _long_evaluation(module)
    else:
        task, *flags = _evaluation(data)
    command = shlex.join([task, "--model", str(checkpoint), *flags])
    lines = ["Evaluate the checkpoint:", f"  {_evaluate_command()} {command}"]
    if not isinstance(module, HostedModule):
        return lines
    check = shlex.join(["check", "--model", str(checkpoint)])
    return ["See what changed from the host:", f"  {_evaluate_command()} {check}", *lines]


def _evaluate_command() -> str:
    script = Path(sys.argv[0])
    if script.name != "train.py":
        return program("tam-eval")
    return f"{program('python')} {shlex.quote(str(script.with_name('evaluate.py')))}"


def _long_evaluation(module: ContextExtension) -> list[str]:
    """The arguments that score a calibration. `qa` leaves out what it was trained on by itself."""
    data, people, length = module.data, module.people, module.length
    if people is None:
        return ["recall", "--probes", "facts", "--documents", "1", "--lengths", str(length)]
    if data.questions_text is not None:
        needed = sum(len(run.tokens) for run in people.training + people.held_out) + ROOM
        further = ["--extend", str(needed)] if needed > length else []
        return ["qa", "--text", data.questions_text, "--data", str(data.questions), *further]
    if data.questions in SQUAD_PARTS:
        return ["qa", "--documents", "1", "--lengths", str(length)]
    length = min(length, sum(len(run.tokens) for run in people.held_out))
    return ["qa", "--data", str(data.questions), "--documents", "1", "--lengths", str(length)]


def _evaluation(data: WindowData) -> list[str]:
    """The arguments that score a checkpoint on text that it was not trained on."""
    if isinstance(data, SyntheticData):
        if not isinstance(signal := data.signal, Signal):
            return ["synthetic", "--kind", signal.kind]
        flags = ["--kind", signal.kind, "--period", signal.period, "--noise", signal.noise]
        return ["synthetic", *map(str, flags), "--length", str(8 * data.seq_len)]
    flags = ["--data", "HELD_OUT_FILE"]
    if isinstance(data, TextData):
        if data.chats:
            return ["chat"]
        corpus = data.validation_corpus or data.corpus
        if isinstance(corpus, Hub):
            flags = ["--dataset", corpus.name, "--split", "validation", "--limit", "200"]
            flags += ["--dataset_config", corpus.config] if corpus.config else []
        elif not isinstance(corpus, Files):
            flags = ["--dataset", "pydoc"]
        elif data.validation_corpus or "validation" in corpus.splits:
            flags = ["--data", str(corpus.path), "--split", "validation"]
        if (name := getattr(corpus, "text_field", "text")) != "text":
            flags += ["--text_field", name]
    return ["perplexity", *map(str, flags), "--max_length", str(data.seq_len)]
