"""Shard the base model over devices with FSDP2, while checkpoints keep the single-device format."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from tam.support.internals.lightning import DataParallelOnly

WHOLE = StateDictOptions(full_state_dict=True, ignore_frozen_params=True, strict=False)


def shard(units: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Shard each unit on its own, since attention transfer calls them outside the model."""
    for unit in units:
        fully_shard(unit, mesh=mesh["data_parallel"], reshard_after_forward=True)


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Temporarily unshard all weights, so that ranks can run different numbers of passes."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    try:
        for unit in units:
            unit.set_reshard_after_forward(False)
            unit.set_reshard_after_backward(False)
            unit.unshard()
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True)
            unit.set_reshard_after_backward(True)
            unit.reshard()


class FSDP2Strategy(DataParallelOnly):
    """Fully sharded data parallelism over all devices.

    Args:
        timeout_minutes: How long a rank waits for the others.
    """

    def __init__(self, timeout_minutes: float = 30) -> None:
        super().__init__(
            tensor_parallel_size=1,
            save_distributed_checkpoint=False,
            timeout=timedelta(minutes=timeout_minutes),
        )

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True  # the parent restores it inside `load_checkpoint`, which ours only reads

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return get_model_state_dict(self._module, options=WHOLE)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        state = optimizer.state_dict()
        if not optimizer.state:  # torch would take a step, to have moments to gather
            return state
        named: Any = get_optimizer_state_dict(self._module, optimizer, options=WHOLE)["state"]
        numbered = enumerate(self._names_in(optimizer))
        return state | {"state": {i: named[name] for i, name in numbered if name in named}}

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        set_model_state_dict(self._module, dict(checkpoint["state_dict"]), options=WHOLE)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (saved,) = self.optimizers, checkpoint["optimizer_states"]
        names = self._names_in(optimizer)
        named: Any = {
            "state": {names[i]: moments for i, moments in saved["state"].items()},
            "param_groups": [
                group | {"params": [names[i] for i in group["params"]]}
                for group in saved["param_groups"]
            ],
        }
        set_optimizer_state_dict(self._module, optimizer, named, options=WHOLE)

    @property
    def _module(self) -> nn.Module:
        assert self.lightning_module is not None
        return self.lightning_module

    def _names_in(self, optimizer: torch.optim.Optimizer) -> list[str]:
        """Return the parameters' names in order. Sharded state is keyed by name, not by index."""
        names = {parameter: name for name, parameter in self._module.named_parameters()}
        return [names[p] for group in optimizer.param_groups for p in group["params"]]
