"""FSDP2: the host's weights sharded over the devices, with the checkpoints of a single one."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only


def shard(units: Iterable[nn.Module], mesh: Any) -> None:
    """Shard each unit on its own, since attention transfer calls them outside the model."""
    for unit in units:
        fully_shard(unit, mesh=mesh["data_parallel"], reshard_after_forward=True)


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Whole weights on every rank, so that ranks can run different numbers of passes."""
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


class FSDP2Strategy(ModelParallelStrategy):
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

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _whole(self._trained())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return _whole(optimizer.state_dict())

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with torch.no_grad():
            for name, parameter in self._trained().items():
                parameter.copy_(_like(parameter, checkpoint["state_dict"][name]))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (saved,) = self.optimizers, checkpoint["optimizer_states"]
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state = {
            index: {
                name: _like(parameters[index], x) if x.ndim else x for name, x in moments.items()
            }
            for index, moments in saved["state"].items()
        }
        optimizer.load_state_dict({**saved, "state": state})

    def _trained(self) -> dict[str, nn.Parameter]:
        assert self.lightning_module is not None
        return {name: p for name, p in self.lightning_module.named_parameters() if p.requires_grad}


def _whole(tree: Any) -> Any:
    return tree_map_only(DTensor, lambda x: x.detach().full_tensor().cpu(), tree)


def _like(parameter: Any, whole: Tensor) -> Tensor:
    return distribute_tensor(
        whole.to(parameter.device), parameter.device_mesh, parameter.placements
    )
