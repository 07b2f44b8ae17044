"""The held-out loss of a run, step by step: what `best.ckpt` and the closing verdict go by."""

import hashlib
from typing import Any

from lightning.pytorch import Callback, Trainer

CLEARLY = 0.02  # in loss, which is 2% in perplexity


class HeldOutRecord(Callback):
    def __init__(self) -> None:
        self.losses: dict[int, float] = {}
        self.held_out = ""  # a digest of the windows that they were measured on

    @staticmethod
    def of(trainer: Any) -> "HeldOutRecord | None":
        return next((c for c in trainer.callbacks if isinstance(c, HeldOutRecord)), None)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if (digest := held_out_digest(trainer)) != self.held_out:
            self.losses, self.held_out = {}, digest  # losses on other text do not compare

    @property
    def first_and_last(self) -> tuple[float, float]:
        return self.losses[min(self.losses)], self.losses[max(self.losses)]

    @property
    def ended_worse(self) -> bool:
        return bool(self.losses) and self.first_and_last[1] > self.first_and_last[0] + CLEARLY

    def state_dict(self) -> dict[str, Any]:
        return {"losses": dict(self.losses), "held_out": self.held_out}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.losses, self.held_out = dict(state_dict["losses"]), state_dict["held_out"]


def note_loss(trainer: Trainer, loss: float) -> None:
    if trainer.state.fn == "fit" and not trainer.sanity_checking:
        record = HeldOutRecord.of(trainer)
        assert record is not None
        record.losses[trainer.global_step] = loss


def held_out_digest(trainer: Any) -> str:
    return hashlib.sha256(trainer.datamodule.held_out.tobytes()).hexdigest()
