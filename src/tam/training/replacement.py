"""Layer replacement: convert a pretrained model's layers, and train only those."""

import copy
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tam.backends import flash_kernel
from tam.config import TorusConfig
from tam.errors import TamError, check_choice, check_nonnegative, check_whole
from tam.hosts.architectures import architecture_of, attention_of, blocks_of
from tam.hosts.context import check_positions
from tam.hosts.loading import trainable_parameters
from tam.hosts.replace import Conversions, convert, layer_indices, plan
from tam.modes import swapped
from tam.training.base import FROZEN_DTYPES, LanguageModelModule
from tam.training.data import Batch, SyntheticData
from tam.training.hosted import HostedModule
from tam.training.losses import relative_error
from tam.training.schedule import Optimizer
from tam.training.sharding import FSDP2Strategy, shard


class LayerReplacement(HostedModule, LanguageModelModule):
    """Convert layers of a pretrained model, then train their projections and fusion.

    Attention transfer first teaches each converted layer to reproduce the original layer's output.
    Then the language-model loss trains them together. Either phase may have no steps.

    Args:
        host: Hub id or folder of the pretrained model.
        layers: Indices of the layers to convert, or all.
        torus: Settings of the converted layers.
        per_layer: Exceptions to `torus`, such as {0: {depth: 8}}.
        transfer_steps: Steps of attention transfer.
        transfer_lr: Its peak learning rate.
        lm_steps: Steps of language-model loss.
        lm_lr: Its peak learning rate.
        optimizer: AdamW and the shape of the schedule.
        gradient_checkpointing: Recompute each block in backward, to save memory.
        revision: The host's branch, tag or commit on the hub.
    """

    def __init__(
        self,
        host: str,
        layers: list[int] | Literal["all"] = [0],  # noqa: B006
        torus: TorusConfig = TorusConfig(),  # noqa: B008
        per_layer: dict[int, dict[str, Any]] | None = None,
        transfer_steps: int = 300,
        transfer_lr: float = 2e-3,
        lm_steps: int = 100,
        lm_lr: float = 1e-4,
        optimizer: Optimizer = Optimizer(),  # noqa: B008
        gradient_checkpointing: bool = False,
        revision: str | None = None,
    ) -> None:
        phases = [("transfer", transfer_steps, transfer_lr), ("lm", lm_steps, lm_lr)]
        for name, steps, rate in phases:
            check_whole(f"model.{name}_steps", steps, 0)
            check_nonnegative(f"model.{name}_lr", rate)
        if transfer_steps == lm_steps == 0:
            raise TamError(
                "model.transfer_steps and model.lm_steps are both 0. To convert without training, "
                "give --layers to evaluate.py."
            )
        super().__init__(phases, optimizer)
        self.open_host(host, revision)
        self.conversions = self._plan(layers, torus, per_layer or {})
        self.gradient_checkpointing = gradient_checkpointing

    def _plan(
        self, layers: Any, torus: TorusConfig, per_layer: dict[int, dict[str, Any]]
    ) -> Conversions:
        config = self.source.config
        architecture_of(config)
        indices = layer_indices(layers, config.num_hidden_layers, "model.layers")
        if strays := sorted(per_layer.keys() - set(indices)):
            raise TamError(f"model.per_layer names layers {strays}. Add them to model.layers.")
        planned: Conversions = {}
        for index in indices:
            changes = {name: _number(value) for name, value in per_layer.get(index, {}).items()}
            for name in changes:
                check_choice("A setting in model.per_layer", name, [f.name for f in fields(torus)])
            planned |= plan(config, [index], replace(torus, **changes))
        return planned

    @property
    def is_control(self) -> bool:
        """True if the converted layers are ordinary attention."""
        return all(config.is_ordinary for config in self.conversions.values())

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data, host = self.trainer.datamodule, self.source.config  # type: ignore[attr-defined]
        if seq_len := getattr(data, "seq_len", None):
            check_positions(host, seq_len, "data.seq_len")
        if isinstance(data, SyntheticData) and data.signal.vocab_size > host.vocab_size:
            raise TamError(
                f"data.vocab_size {data.signal.vocab_size} is over the host's {host.vocab_size}."
            )
        if any(config.backend == "flash2" for config in self.conversions.values()):
            device = self.trainer.strategy.root_device
            flash_kernel.require(device, FROZEN_DTYPES[self.trainer.precision])

    def configure_model(self) -> None:
        if hasattr(self, "model"):
            return
        model = self.load_frozen_host()
        self.originals = nn.ModuleDict(
            {str(i): copy.deepcopy(attention_of(model, i)) for i in self.conversions}
        )
        self.model = convert(model, self.conversions)
        for layer in self.conversions:
            attention_of(model, layer).float()
        for parameter in trainable_parameters(model, self.conversions).values():
            parameter.requires_grad_(True)
        if self.gradient_checkpointing:
            # transformers is renaming this method.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)()
            model.disable_input_require_grads()  # backward can stop at the first converted layer
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            architecture = architecture_of(model.config)
            names = (architecture.attention, architecture.mlp)
            units = [getattr(block, name) for block in blocks_of(model) for name in names]
            shard([*units, *self.originals.values()], self.device_mesh)
        self.train()

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        if self.phase.name == "lm":
            return super().training_step(batch)
        errors = self.transfer_errors(batch["tokens"][:, :-1])
        loss = torch.stack(list(errors.values())).mean()
        by_layer = {f"transfer_error/layer_{i}": error.detach() for i, error in errors.items()}
        return {"loss": loss, "train/transfer_loss": loss.detach(), **by_layer}

    def transfer_errors(self, tokens: Tensor) -> dict[int, Tensor]:
        """Each converted layer's error against the original, on the original's hidden states."""
        self.model.eval()  # dropout would only blur the target
        calls: dict[int, tuple[Any, Any, Tensor]] = {}

        def record(layer: int, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            calls[layer] = (args, kwargs, output[0])

        base, name = self.model.base_model, architecture_of(self.model.config).blocks
        needed = blocks_of(self.model)[: max(self.conversions) + 1]
        with torch.no_grad(), self.untouched(), swapped(base, name, needed), ExitStack() as hooks:
            for layer, original in self.originals.items():
                hook = partial(record, int(layer))
                hooks.enter_context(original.register_forward_hook(hook, with_kwargs=True))
            base(input_ids=tokens, use_cache=False)
        return {
            layer: relative_error(
                attention_of(self.model, layer)(*args, **kwargs)[0], target
            ).mean()
            for layer, (args, kwargs, target) in calls.items()
        }


def _number(value: Any) -> Any:
    """YAML reads `1e-4` as a string where no type says otherwise."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
