"""What a calibration run reports and leaves behind."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, __version__
from torch import Tensor

from tam.models import checkpoint
from tam.training.extension.validation import LABELS
from tam.training.maps import head_maps
from tam.training.monitor import log_scalars, tensorboards

SMALL = "calibration.ckpt"


class BeforeAndAfter(Callback):
    """Validates the gear alone before the first step, and the calibrated model after the last."""

    def __init__(self) -> None:
        self.scores: dict[str, dict[str, float]] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step == 0:
            self._measure("before", trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.reading = None  # make room for the held-out text's keys and values
        self._measure("after", trainer, pl_module)

    def _measure(self, stage: str, trainer: Any, module: Any) -> None:
        if not trainer.limit_val_batches:
            return
        if module.validation.latest[0] != trainer.global_step:
            module.read_held_out()
            scores = module.validation.pop(trainer.global_step)
            module.note_scores(scores)
            log_scalars(trainer, {f"val/{name}": score for name, score in scores.items()})
        self.scores[stage] = module.validation.latest[1]

    def summary(self, module: Any) -> list[str]:
        if not self.scores:
            return ["Nothing was validated, since trainer.limit_val_batches is 0."]
        title = f"Held out, at {module.length:,} tokens"
        lines = [f"{title:<40}" + "".join(f"{stage:>10}" for stage in self.scores)]
        for name, label in LABELS.items():
            lines.append(
                f"  {label:<38}" + "".join(f"{s[name]:10.3f}" for s in self.scores.values())
            )
        return lines

    def state_dict(self) -> dict[str, Any]:
        return dict(self.scores)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scores = dict(state_dict)


class CalibrationMaps(Callback):
    """Draws what each head has learned."""

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        def stacked(name: str) -> Tensor:
            return torch.stack([getattr(c, name).detach().cpu() for c in pl_module.calibrations])

        maps = {
            "log α: sharper far scores": stacked("log_sharpness"),
            "β: more weight on far keys": stacked("offset"),
            "size of the lens": stacked("lens").flatten(2).norm(dim=-1),
            "reach of each KV head: 1 reads far": stacked("reach"),
        }
        for writer in tensorboards(trainer):
            figure = head_maps(maps, list(pl_module.conversions))
            writer.add_figure("calibration", figure, trainer.global_step, close=False)

    on_validation_end = on_train_end


class SmallCheckpoint(Callback):
    """Writes the calibration alone, with its lenses in float16: the file to share."""

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.checkpoint_callbacks:
            return
        content: dict[str, Any] = {"state_dict": pl_module.state_dict()}
        pl_module.on_save_checkpoint(content)
        weights = {
            name: x.to("cpu", torch.float16 if name.endswith(".lens") else x.dtype)
            for name, x in content["state_dict"].items()
        }
        small = {name: content[name] for name in (checkpoint.HEADER, "rng")}
        small |= {"state_dict": weights, "pytorch-lightning_version": __version__}
        trainer.strategy.save_checkpoint(small, Path(trainer.default_root_dir) / SMALL)
