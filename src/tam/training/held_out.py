"""Record held-out scores during a run, for `best.ckpt`, the closing table and the exit status."""

import hashlib
from contextlib import nullcontext
from typing import Any

from lightning.pytorch import Callback, Trainer

from tam.support.internals.lightning import is_accumulating
from tam.training.monitor import log_scalars

CLEARLY = 0.02  # in loss, which is 2% in perplexity

Scores = dict[str, float]


class HeldOutRecord(Callback):
    """A callback that scores each of the module's `stages`, and records each validation's loss.

    The module has `pop_scores()`, and `judged_loss(scores)`, which is None while it is too early.
    A stage is "untouched", "start", "resumed", the name of a phase that has ended, or "end".
    """

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}  # by step
        self.stages: dict[str, Scores] = {}
        self.held_out = ""  # a digest of the windows that they were measured on
        self._latest: tuple[int, Scores] = (-1, {})

    @staticmethod
    def of(trainer: Any) -> "HeldOutRecord | None":
        return next((c for c in trainer.callbacks if isinstance(c, HeldOutRecord)), None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        digest = hashlib.sha256(pl_module.held_out_bytes()).hexdigest()
        if trainer.global_step == 0 or digest != self.held_out:  # old scores do not compare
            self.losses, self.stages, self.held_out, self._latest = {}, {}, digest, (-1, {})
            self._measure("untouched", trainer, pl_module)
        if not self.losses and not self.stages.keys() & {"start", "resumed"}:
            self._measure("resumed" if trainer.global_step else "start", trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        for phase in pl_module.phases:
            ended = trainer.global_step == min(phase.stop, trainer.max_steps) > phase.start
            if ended and not is_accumulating(trainer):
                self._measure(phase.name, trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._measure("end", trainer, pl_module)

    def note(self, trainer: Trainer, module: Any, scores: Scores) -> None:
        """Record the scores of a pass over all the held-out text at the current step."""
        self._latest = (trainer.global_step, scores)
        if (loss := module.judged_loss(scores)) is not None:
            self.losses[trainer.global_step] = loss

    def _measure(self, stage: str, trainer: Trainer, module: Any) -> None:
        if stage not in module.stages:
            return
        step, scores = self._latest
        if step != trainer.global_step:
            with module.untouched() if stage == "untouched" else nullcontext():
                module.read_held_out()
            scores = module.pop_scores()
            if stage != "untouched":
                self.note(trainer, module, scores)
                log_scalars(trainer, module.logged("val", scores))
        self.stages[stage] = scores
        if "perplexity" in scores:
            tag = module.start_tag if stage == "start" else stage
            log_scalars(trainer, {f"stages/{tag}_perplexity": scores["perplexity"]})

    def by_label(self, module: Any) -> dict[str, Scores]:
        """Return each stage's scores by label, plus this step's if it was scored mid-stage."""
        labelled = {
            module.stages[name]: x for name, x in self.stages.items() if name in module.stages
        }
        step, scores = self._latest
        is_new = step == module.global_step and scores not in labelled.values()
        return labelled | ({f"at step {step:,}": scores} if is_new else {})

    @property
    def first_and_last(self) -> tuple[float, float]:
        return self.losses[min(self.losses)], self.losses[max(self.losses)]

    @property
    def ended_worse(self) -> bool:
        return bool(self.losses) and self.first_and_last[1] > self.first_and_last[0] + CLEARLY

    def state_dict(self) -> dict[str, Any]:
        return {"losses": dict(self.losses), "stages": dict(self.stages), "held_out": self.held_out}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.losses, self.stages = dict(state_dict["losses"]), dict(state_dict["stages"])
        self.held_out = state_dict["held_out"]
