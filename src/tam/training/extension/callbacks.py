"""A calibration run's heat maps in TensorBoard, and its small checkpoint for sharing."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, __version__
from torch import Tensor

from tam.models import checkpoint
from tam.training.maps import head_maps
from tam.training.monitor import tensorboards


class CalibrationMaps(Callback):
    """A callback that draws each head's calibration as heat maps in TensorBoard."""

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        def stacked(name: str) -> Tensor:
            return torch.stack([getattr(c, name).detach().cpu() for c in pl_module.calibrations])

        matrix = "gate" if pl_module.calibrations[0].lens is None else "lens"
        maps = {
            "log α: sharper far scores": stacked("log_sharpness"),
            "β: more weight on far keys": stacked("offset"),
            f"size of the {matrix}": stacked(matrix).flatten(2).norm(dim=-1),
            "reach of each KV head: 1 reads far": stacked("reach"),
        }
        for writer in tensorboards(trainer):
            figure = head_maps(maps, list(pl_module.conversions))
            writer.add_figure("calibration", figure, trainer.global_step, close=False)

    on_validation_end = on_train_end


def save_small(module: Any, path: Path) -> None:
    """Save only the calibration, with its far-query projections in float16, as a file to share."""
    content: dict[str, Any] = {"state_dict": module.state_dict()}
    module.on_save_checkpoint(content)
    weights = {
        name: x.to("cpu", torch.float16 if name.endswith(".lens") else x.dtype)
        for name, x in content["state_dict"].items()
    }
    small = {name: content[name] for name in (checkpoint.HEADER, "rng", "head_order", "training")}
    small |= {"state_dict": weights, "pytorch-lightning_version": __version__}
    module.trainer.strategy.save_checkpoint(small, path)
