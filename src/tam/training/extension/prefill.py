"""Keep the training text's KV cache from step to step, and rebuild it exactly on resuming."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from tam.support.modes import swapped
from tam.training.extension.reading import Reading
from tam.training.hosted import HostedModule


def weights_of(module: HostedModule) -> dict[str, Tensor]:
    return {name: p.detach().clone() for name, p in module.trained_parameters().items()}


@contextmanager
def using(module: HostedModule, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Put these values into a module's trained parameters, for this block."""
    with ExitStack() as stack:
        for name, p in module.trained_parameters().items():
            stack.enter_context(swapped(p, "data", weights.get(name, p.data).to(p.device)))
        yield


class Prefill:
    """One text at a time, prefilled with the calibration of the step that first asked for it.

    Attributes:
        read_as: Which text that is, and those weights. A checkpoint keeps them.
    """

    def __init__(self, read_as: dict[str, Any] | None = None) -> None:
        self.read_as = read_as or {"text": None}
        self.reading: Reading | None = None

    def of(self, module: HostedModule, text: list[Any], build: Callable[[], Reading]) -> Reading:
        """Return the text of this name. If it is new, `build` is called with its weights."""
        if text != self.read_as["text"]:
            self.reading, self.read_as = None, {"text": text, "weights": weights_of(module)}
        if self.reading is None:
            with using(module, self.read_as["weights"]):
                self.reading = build()
        return self.reading
