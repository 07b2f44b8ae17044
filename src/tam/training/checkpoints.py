"""Write checkpoints so that no failure leaves a run without a loadable one."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from tam.models.checkpoint import read_checkpoint
from tam.support import signals
from tam.support.errors import TamError, check_whole, first_line
from tam.support.files import atomic, set_aside
from tam.support.internals.lightning import is_accumulating, validates_next
from tam.support.locks import locked
from tam.training.held_out import HeldOutRecord

LAST, BEST, LOCK = "last.ckpt", "best.ckpt", ".fit.lock"


class CheckpointFiles(TorchCheckpointIO):
    """Checkpoint I/O that saves atomically, refuses diverged weights, and loads only plain data."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if not all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()):
            raise TamError(
                f"The weights are no longer finite, so {path} was not overwritten. Lower the "
                "learning rate, or use a wider --trainer.precision."
            )
        try:
            with atomic(Path(path)) as temporary, temporary.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch's writer wraps what the file raised
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise TamError(
                f"Cannot save {path} ({first_line(cause)}). The previous checkpoint is intact: "
                "make room, and resume with --ckpt_path last."
            ) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        return read_checkpoint(path)


class LastCheckpoint(Checkpoint):
    """Keep `last.ckpt`, and `best.ckpt` by held-out loss, in the trainer's `default_root_dir`.

    It locks that folder. On SIGTERM or Ctrl-C it lets the step end, saves it, and stops the run.

    Args:
        every_n_steps: Steps between saves. The end of a run is always saved.
    """

    def __init__(self, every_n_steps: int = 100) -> None:
        check_whole("checkpoint.every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps
        self.saved_step = 0
        self.best_loss = math.inf
        self._lock, self._started = ExitStack(), False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder, refusal = Path(trainer.default_root_dir), None
        if stage == "fit" and trainer.is_global_zero:
            try:
                busy = f"Another run is training in {folder}."
                self._lock.enter_context(locked(folder / LOCK, busy, "--trainer.default_root_dir"))
            except TamError as error:
                refusal = str(error)
        if refusal := trainer.strategy.broadcast(refusal):
            raise TamError(refusal)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._started = False
        self._lock.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Save on `Stopped`, which is safe since all ranks raise it together between two steps."""
        try:
            if isinstance(exception, signals.Stopped) and self._started:
                self._save(trainer)
                last = Path(trainer.default_root_dir) / LAST
                exception.add_note(
                    f"Saved step {self.saved_step} in {last}. Resume with --ckpt_path last."
                )
        finally:
            self.teardown(trainer, pl_module, "fit")
            signals.forget()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder, self.saved_step = Path(trainer.default_root_dir), trainer.global_step
        if trainer.is_global_zero:
            for abandoned in folder.glob(".*.ckpt.*.tmp"):  # left by a kill during a save
                abandoned.unlink()
            resumed = trainer.ckpt_path and Path(trainer.ckpt_path).resolve()
            if resumed != (folder / LAST).resolve():
                earlier = (path for path in folder.glob("*.ckpt") if path.resolve() != resumed)
                if moved := set_aside(earlier, folder):
                    pl_module.print(f"Moved an earlier run's checkpoints to {moved}")
            self.best_loss = self._earlier_best(trainer, folder)
        self.best_loss = trainer.strategy.broadcast(self.best_loss)
        self._save_if_best(trainer)
        self._started = True
        signals.defer()

    def _earlier_best(self, trainer: Trainer, folder: Path) -> float:
        best = saved_best(trainer)
        if best is None and (moved := set_aside([folder / BEST], folder)):
            trainer.print(f"Moved {BEST}, which was chosen on other held-out text, to {moved}")
        return math.inf if best is None else best[1]

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not validates_next(trainer):  # else wait until other callbacks have seen its scores
            self._between_batches(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._between_batches(trainer)

    def _between_batches(self, trainer: Trainer) -> None:
        if is_accumulating(trainer):
            return self._save_if_best(trainer)
        if trainer.global_step % self.every_n_steps == 0 and trainer.global_step > self.saved_step:
            self._save(trainer)
        self._save_if_best(trainer)
        asked = torch.tensor(signals.received(), device=trainer.strategy.root_device)
        # If early stopping has just fired, end normally. Otherwise a resume would train on.
        if (number := int(trainer.strategy.all_gather(asked).max())) and not trainer.should_stop:
            raise signals.Stopped(number)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._save_if_best(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._started and trainer.global_step:  # resumed after its last step
            self._save_shared(trainer)

    def _save_if_best(self, trainer: Trainer) -> None:
        record = HeldOutRecord.of(trainer)
        if record and (loss := record.losses.get(trainer.global_step, math.inf)) < self.best_loss:
            self.best_loss = loss
            trainer.save_checkpoint(Path(trainer.default_root_dir) / BEST, weights_only=False)

    def _save(self, trainer: Trainer) -> None:
        self.saved_step = trainer.global_step
        trainer.save_checkpoint(Path(trainer.default_root_dir) / LAST, weights_only=False)
        self._save_shared(trainer)

    def _save_shared(self, trainer: Any) -> None:
        if save := getattr(trainer.lightning_module, "save_to_share", None):
            save(Path(trainer.default_root_dir))


def saved_best(trainer: Trainer) -> tuple[int, float] | None:
    """Return the step and loss of `best.ckpt`, if it was scored on this run's held-out text."""
    path, record = Path(trainer.default_root_dir) / BEST, HeldOutRecord.of(trainer)
    if record is None or not path.is_file():
        return None
    content = read_checkpoint(path)
    saved, step = content["callbacks"].get(record.state_key, {}), content["global_step"]
    return (step, saved["losses"][step]) if saved.get("held_out") == record.held_out else None
