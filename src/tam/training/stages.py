"""Held-out perplexity at each stage of a run: untouched, swapped, transferred and trained."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from tam.support.internals.lightning import is_accumulating
from tam.training.monitor import log_scalars
from tam.training.record import HeldOutRecord, held_out_digest, note_loss

LABELS = {
    "untouched": "untouched",
    "swapped": "just after the swap",
    "initial": "before training",
    "resumed": "on resuming",
    "transfer": "after transfer",
    "lm": "after training",
}


class Stages(Callback):
    def __init__(self) -> None:
        self.perplexities: dict[str, float] = {}
        self.held_out = ""  # a digest of the windows that they were measured on

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        digest, has_host = held_out_digest(trainer), hasattr(pl_module, "untouched")
        if trainer.global_step == 0 or digest != self.held_out:
            self.perplexities, self.held_out = {}, digest  # scores on other text do not compare
            if has_host:
                with pl_module.untouched():
                    self._measure("untouched", trainer, pl_module)
        if trainer.global_step == 0:
            self._measure("swapped" if has_host else "initial", trainer, pl_module)
        elif (record := HeldOutRecord.of(trainer)) and not record.losses:
            self._measure("resumed", trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        step = trainer.global_step
        for phase in pl_module.phases:
            ended = step == min(phase.stop, trainer.max_steps) > phase.start
            if ended and not is_accumulating(trainer):
                self._measure(phase.name, trainer, pl_module)

    def _measure(self, stage: str, trainer: Trainer, module: Any) -> None:
        module.read_held_out()
        loss = module.pop_held_out_loss()
        self.perplexities[stage] = perplexity = float(loss.exp())
        scalars = {f"stages/{stage}_perplexity": perplexity}
        if stage != "untouched":
            note_loss(trainer, float(loss))
            scalars |= {"val/loss": float(loss), "val/perplexity": perplexity}
        log_scalars(trainer, scalars)

    def summary(self) -> list[str]:
        """One line for each stage that the run has reached."""
        return [f"  {LABELS[s]:<20}{value:10.2f}" for s, value in self.perplexities.items()]

    def state_dict(self) -> dict[str, Any]:
        return {"perplexities": self.perplexities, "held_out": self.held_out}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.perplexities = dict(state_dict["perplexities"])
        self.held_out = state_dict["held_out"]
