"""Refuse, by name, the Lightning trainer flags that cannot work here."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from tam.support.errors import TamError, check_whole
from tam.training.sharding import FSDP2Strategy

NO_EPOCHS = "The data is one endless stream, and has no epochs. Use"
# For each flag: the values that are accepted because they change nothing, and the advice to give.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "max_epochs": ((None, -1), f"{NO_EPOCHS} trainer.max_steps."),
    "min_epochs": ((None, 0), f"{NO_EPOCHS} trainer.min_steps."),
    "limit_train_batches": ((None,), f"{NO_EPOCHS} trainer.max_steps."),
    "check_val_every_n_epoch": ((None,), f"{NO_EPOCHS} trainer.val_check_interval."),
    "reload_dataloaders_every_n_epochs": ((0,), f"{NO_EPOCHS} a new run for other data."),
    "overfit_batches": ((0,), f"{NO_EPOCHS} a short text as data.source."),
    "limit_predict_batches": ((None,), "There is no predict. Use evaluate.py."),
    "model_registry": ((None,), "Checkpoints stay in the run's folder."),
}


def check_flags(trainer: Any) -> None:
    """Raise if the parsed `trainer` section sets a flag that is not supported."""
    check_whole("trainer.accumulate_grad_batches", trainer.accumulate_grad_batches)
    if trainer.max_steps != -1:
        check_whole("trainer.max_steps", trainer.max_steps)
    for name, (idle, advice) in REFUSED.items():
        if trainer.get(name, idle[0]) not in idle:
            raise TamError(f"trainer.{name} {trainer[name]} cannot be used. {advice}")
    if isinstance(trainer.val_check_interval, float):
        raise TamError(f"trainer.val_check_interval is a share. {NO_EPOCHS} a number of batches.")
    if not trainer.use_distributed_sampler:
        raise TamError(
            "trainer.use_distributed_sampler cannot be off: ranks always share the data."
        )


def check_parts(trainer: Trainer, plugins: Any) -> None:
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy | FSDP2Strategy):
        name = type(trainer.strategy).__name__
        raise TamError(f"trainer.strategy {name} cannot be used. Use auto, ddp or fsdp2.")
    listed = plugins if isinstance(plugins, list) else [plugins]
    if any(isinstance(plugin, CheckpointIO) for plugin in listed):
        raise TamError("trainer.plugins cannot hold a CheckpointIO: a run saves atomically itself.")
