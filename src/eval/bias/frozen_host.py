"""The base class of the runs that train something beside a model, and leave its weights alone."""

from tam.models.lengths import check_positions
from tam.models.loading import load_opened
from tam.models.opening import OpenedModel
from tam.support.errors import TamError
from tam.training.base import FROZEN_DTYPES, ScheduledModule
from tam.training.sharding import FSDP2Strategy


class FrozenHostModule(ScheduledModule):
    """Loads `source` as evaluate.py does, onto the trainer's device."""

    source: OpenedModel
    bfloat16_linear = False

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            raise TamError(f"{type(self).__name__} is not sharded. Use --trainer.strategy ddp.")
        check_positions(self.source.config, self.trainer.datamodule.seq_len, "data.seq_len")  # type: ignore[attr-defined]

    def configure_model(self) -> None:
        if not hasattr(self, "model"):
            device, dtype = self.trainer.strategy.root_device, FROZEN_DTYPES[self.trainer.precision]
            self.model = load_opened(
                self.source, device, dtype, bfloat16_linear=self.bfloat16_linear, frozen=True
            )
