"""What `fit` prints at its end: the scores, and what to run next."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from tam.data.corpus import Files, Hub
from tam.training.checkpoints import LAST
from tam.training.data import SyntheticData, TextData
from tam.training.extension.callbacks import SMALL, BeforeAndAfter
from tam.training.stages import Stages

CONTROL = (
    "--model.torus.depth 1 --model.torus.lambda_distance 0 --model.torus.wrap false "
    "--model.torus.window_size null --model.torus.fusion_rank null --model.per_layer null "
    "--model.torus.gear 1 --model.torus.anchors 0 --model.torus.calibrated false "
    "--model.transfer_steps 0"
)


def closing_lines(trainer: Any) -> list[str]:
    folder, module, lines = Path(trainer.default_root_dir), trainer.lightning_module, []
    stages = next((c for c in trainer.callbacks if isinstance(c, Stages)), None)
    if stages is not None:
        lines += ["", "Held-out perplexity", *stages.summary(), *_stopped_early(module)]
        if {"untouched", "lm"} <= stages.perplexities.keys() and not module.is_control:
            lines += [
                "Training on this text also helps ordinary attention. Before crediting the torus,",
                "train the control by adding these flags:",
                f"  {control_flags(trainer)}",
            ]
    extension = next((c for c in trainer.callbacks if isinstance(c, BeforeAndAfter)), None)
    if extension is not None:
        lines += ["", *extension.summary(module), *_stopped_early(module)]
    lines += [
        "",
        "Open TensorBoard:",
        f"  {_program('tensorboard')} --logdir {shlex.quote(str(folder))}",
    ]
    if (stages or extension) and trainer.checkpoint_callbacks:
        if extension is None:
            saved, (task, *flags) = LAST, _evaluation(trainer.datamodule)
        else:
            saved, task, flags = SMALL, "recall", ["--probes", "facts", "--documents", "1"]
            flags += ["--lengths", str(module.length)]
        command = shlex.join([task, "--model", str(folder / saved), *flags])
        lines += ["Evaluate the checkpoint:", f"  {_evaluate_command()} {command}"]
    return lines


def _stopped_early(module: Any) -> list[str]:
    step, last = module.global_step, module.phases[-1].stop
    return [f"  (stopped at step {step} of {last})"] if step < last else []


def control_flags(trainer: Any) -> str:
    """Ordinary attention in the same layers, with the same schedule of language-model steps."""
    phase, flags = trainer.lightning_module.phases[-1], [CONTROL]
    flags.append(f"--model.lm_steps {phase.stop - phase.start}")
    flags.append(f"--trainer.max_steps {trainer.global_step - phase.start}")
    flags.append(f"--trainer.default_root_dir {shlex.quote(f'{trainer.default_root_dir}_control')}")
    return " ".join(flags)


def _program(name: str) -> str:
    """How to call a program of this environment, which `make` runs without activating."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    return shlex.quote(
        str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    )


def _evaluate_command() -> str:
    script = Path(sys.argv[0])
    if script.name != "train.py":
        return _program("tam-eval")
    return f"{_program('python')} {shlex.quote(str(script.with_name('evaluate.py')))}"


def _evaluation(data: Any) -> list[str]:
    """The arguments that score a checkpoint on text that it was not trained on."""
    if isinstance(data, SyntheticData):
        signal = data.signal
        flags = ["--kind", signal.kind, "--period", signal.period, "--noise", signal.noise]
        return ["synthetic", *map(str, flags), "--length", str(8 * data.seq_len)]
    flags = ["--data", "HELD_OUT_FILE"]
    if isinstance(data, TextData):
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
