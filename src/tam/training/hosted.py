"""What the modules that train inside a pretrained model share."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from tam.hosts.architectures import architecture_of, blocks_of
from tam.hosts.context import declared_length
from tam.hosts.conversions import Conversions, to_primitives
from tam.models.adapters import adapters_off
from tam.models.fingerprint import Fingerprint
from tam.models.linear import check_float32
from tam.models.loading import load_opened
from tam.models.opening import OpenedModel, open_model
from tam.models.saved_adapters import merge_in_float32
from tam.support.errors import TamError
from tam.support.modes import swapped
from tam.training.base import FROZEN_DTYPES, ScheduledModule


class HostedModule(ScheduledModule):
    source: OpenedModel
    conversions: Conversions
    bfloat16_linear: bool
    originals: Any  # by layer, the host's own attention module

    def open_host(self, host: str, revision: str | None) -> None:
        """Of a checkpoint, `source.name` is the pretrained model that it rests on."""
        self.start, self.source = Path(host).expanduser(), open_model(host, revision=revision)
        self.source.refuse_quantized("training")
        self.tokenizer = self.source.tokenizer

    @property
    def fingerprint(self) -> Fingerprint:
        assert self.source.fingerprint is not None
        return self.source.fingerprint

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.bfloat16_linear:
            check_float32(FROZEN_DTYPES[self.trainer.precision])
        folder = Path(self.trainer.default_root_dir).resolve()
        if stage == "fit" and self.start.is_file() and self.start.resolve().parent == folder:
            raise TamError(
                f"model.host {self.start} is in this run's own folder, and would be replaced. Give "
                "another --trainer.default_root_dir, or resume that run with --ckpt_path."
            )

    def load_frozen_host(self) -> PreTrainedModel:
        self.host_record = self.fingerprint.record()  # now: the files may change during the run
        dtype = FROZEN_DTYPES[self.trainer.precision]
        merge_in_float32(model := load_opened(self.source, dtype=dtype))
        return model.requires_grad_(False)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """The model as it was before this run converted or trained anything."""
        name, blocks = architecture_of(self.model.config).attention, blocks_of(self.model)
        with adapters_off(self.model), ExitStack() as stack:
            for layer, original in self.originals.items():
                stack.enter_context(swapped(blocks[int(layer)], name, original.eval()))
            yield

    def header(self) -> dict[str, Any]:
        layers, length = to_primitives(self.conversions), declared_length(self.source.config)
        return {"kind": "converted", "host": self.host_record, "layers": layers, "length": length}

    def check_resumes(self, saved: Mapping[str, Any]) -> None:
        if "host" in saved:
            self.fingerprint.check(saved["host"], "--ckpt_path")
        super().check_resumes({**saved, "host": self.header()["host"]})  # it may have moved
