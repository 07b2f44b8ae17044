"""Keep the training text's KV cache from step to step, and rebuild it exactly on resuming."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tam.support.modes import swapped
from tam.training.extension.reading import Reading
from tam.training.extension.whitening import WHITENED, query_moments, whiteners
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

    def of(
        self, module: HostedModule, text: list[Any], build: Callable[[], Reading], is_needed: bool
    ) -> Reading:
        """Return the text of this name. `is_needed` is False if each step reads all of it anyway.

        A run's first text also gives the optimizer its whitening.
        """
        if text != self.read_as["text"]:
            self.reading, self.read_as = None, {"text": text, "weights": weights_of(module)}
        if self.reading is None:
            reading, matrices = build(), _whitened_group(module.trainer.optimizers[0])
            is_first = "whiteners" not in matrices
            watching: Any = query_moments(module.model) if is_first else nullcontext({})
            with using(module, self.read_as["weights"]), watching as queries:
                if is_first or is_needed:
                    reading.read()
            if is_first:
                matrices["whiteners"] = whiteners(module.model, queries, reading.stores)
            self.reading = reading
        return self.reading


def _whitened_group(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return next(group for group in optimizer.param_groups if group["name"] in WHITENED)
