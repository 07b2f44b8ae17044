"""What `fit` prints at its end: the scores, and what to run next.

A package adds to the latter by an entry point in the group `tam.next_steps`: a function from the
LightningModule, the data module and the checkpoint's path to some lines.
"""

import math
import shlex
import shutil
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from tam.training.checkpoints import BEST, LAST, saved_best
from tam.training.held_out import HeldOutRecord

NOTICEABLY = 0.001  # in loss


def closing_lines(trainer: Any) -> list[str]:
    folder, module, lines = Path(trainer.default_root_dir), trainer.lightning_module, []
    if record := HeldOutRecord.of(trainer):
        lines += ["", *module.held_out_table(record.stages), *_stopped_early(module)]
        lines += _behind_untouched(record)
        if {"untouched", "lm"} <= record.stages.keys() and not module.is_control:
            lines += [
                "Training on this text also helps ordinary attention. Before crediting the torus,",
                "train the control by adding these flags:",
                f"  {control_flags(trainer)}",
            ]
    lines += [
        "",
        "Open TensorBoard:",
        f"  {program('tensorboard')} --logdir {shlex.quote(str(folder))}",
    ]
    if record and trainer.checkpoint_callbacks:
        saved = folder / (_best_file(trainer) or getattr(module, "shared_file", LAST))
        for step in entry_points(group="tam.next_steps"):
            lines += step.load()(module, trainer.datamodule, saved)
    return lines


def _stopped_early(module: Any) -> list[str]:
    step, last = module.global_step, module.phases[-1].stop
    return [f"  (stopped at step {step} of {last})"] if step < last else []


def _behind_untouched(record: HeldOutRecord) -> list[str]:
    if "untouched" not in record.stages or not record.losses:
        return []
    gap = record.first_and_last[1] - math.log(record.stages["untouched"]["perplexity"])
    worse = f"It ends {math.expm1(gap):.1%} worse in held-out perplexity than the untouched model."
    return [worse] if gap > NOTICEABLY else []


def control_flags(trainer: Any) -> str:
    folder = shlex.quote(f"{trainer.default_root_dir}_control")
    return f"--model.control true --trainer.default_root_dir {folder}"


def harm(trainer: Any) -> str | None:
    """What to say if the run has ended clearly worse than it began."""
    record = HeldOutRecord.of(trainer)
    if record is None or not record.ended_worse:
        return None
    first, last = record.first_and_last
    rise = f"its held-out loss rose from {first:.3f} to {last:.3f}"
    advice = "No better checkpoint was kept."
    if trainer.checkpoint_callbacks and (best := saved_best(trainer)) and best[1] < last:
        path = Path(trainer.default_root_dir) / BEST
        advice = f"Use {path}, from step {best[0]} with a loss of {best[1]:.3f}."
    return f"Training made the model worse: {rise}. {advice} Lower the learning rates to try again."


def _best_file(trainer: Any) -> str | None:
    """`best.ckpt`, where it is better than the last step."""
    record, best = HeldOutRecord.of(trainer), saved_best(trainer)
    return BEST if record and best and best[1] < record.first_and_last[1] else None


def program(name: str) -> str:
    """How to call a program of this environment, which `make` runs without activating."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    return shlex.quote(
        str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    )
