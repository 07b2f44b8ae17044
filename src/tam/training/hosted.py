"""What the modules that train inside a pretrained model share."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import PreTrainedModel

from tam.errors import TamError
from tam.hosts import checkpoint
from tam.hosts.architectures import architecture_of, blocks_of
from tam.hosts.fingerprint import stored_fingerprint
from tam.hosts.loading import Source
from tam.hosts.replace import Conversions, to_primitives
from tam.modes import swapped
from tam.training.base import FROZEN_DTYPES, ScheduledModule


class HostedModule(ScheduledModule):
    source: Source
    fingerprint: str
    conversions: Conversions
    originals: Any  # by layer, the host's own attention module

    def open_host(self, host: str, revision: str | None) -> None:
        self.source = Source.open(host, revision=revision)
        if self.source.conversions or self.source.trained:
            raise TamError(f"model.host {host} is already converted. Resume it with --ckpt_path.")
        self.tokenizer = self.source.tokenizer

    def load_frozen_host(self) -> PreTrainedModel:
        self.fingerprint = stored_fingerprint(self.source.name, self.source.revision)
        return self.source.load(dtype=FROZEN_DTYPES[self.trainer.precision]).requires_grad_(False)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """The model with its original attention back in place."""
        name, blocks = architecture_of(self.model.config).attention, blocks_of(self.model)
        with ExitStack() as stack:
            for layer, original in self.originals.items():
                stack.enter_context(swapped(blocks[int(layer)], name, original.eval()))
            yield

    def header(self) -> dict[str, Any]:
        source = self.source
        host = {"name": source.name, "revision": source.revision, "fingerprint": self.fingerprint}
        return {"kind": "converted", "host": host, "layers": to_primitives(self.conversions)}

    def check_resumes(self, saved: Mapping[str, Any]) -> None:
        if "host" in saved:
            checkpoint.check_host(saved["host"], self.source.name, self.fingerprint, "--ckpt_path")
        super().check_resumes({**saved, "host": self.header()["host"]})  # it may have moved
