"""Layer replacement: convert a pretrained model's layers, and train only those."""

import copy
from dataclasses import asdict
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from tam.attention.base import Attention
from tam.attention.config import TorusConfig
from tam.attention.custom import Custom
from tam.attention.recipes import check_can_run, sample
from tam.hosts.architectures import (
    architecture_of,
    attention_of,
    blocks_of,
    layer_of,
    projections_of,
)
from tam.hosts.context import declared_length, trained_length
from tam.hosts.conversions import Conversions, layer_in, tori
from tam.hosts.replace import convert, plan
from tam.models import adapters, checkpoint
from tam.models.adapters import Lora
from tam.models.lengths import check_positions
from tam.models.linear import pack_frozen
from tam.support.errors import TamError, check_nonnegative, check_whole
from tam.support.modes import evaluating
from tam.training import transfer
from tam.training.base import FROZEN_DTYPES
from tam.training.batches import Batch, batch_of
from tam.training.distillation import DistillingModule
from tam.training.footprint import advice_for, footprint_of
from tam.training.gates import has_gates, shrink_gates
from tam.training.layers import control_of, plan_layers
from tam.training.memory import Footprint, Sizes, fits_easily
from tam.training.schedule import Optimizer
from tam.training.sharding import FSDP2Strategy, shard

TRANSFER_STEPS = 300


def unfreeze_attention(model: PreTrainedModel, layer: int) -> None:
    """Train a layer's projections in float32, and its torus if it has one."""
    attention = attention_of(model, layer).float()
    for module in (*projections_of(model, layer), getattr(attention, "torus", nn.Identity())):
        module.requires_grad_(True)


def recompute_blocks(model: PreTrainedModel) -> None:
    """Switch gradient checkpointing on. It acts in the blocks whose `training` flag is set."""
    enable = getattr(model, "activation_checkpointing_enable", None)  # transformers is renaming it
    (enable or model.gradient_checkpointing_enable)()
    model.disable_input_require_grads()  # backward can stop at the first converted layer


class LayerReplacement(DistillingModule):
    """Convert layers of a pretrained model, then train their projections, fusion and gates.

    Attention transfer first teaches each converted layer to reproduce the original layer's output.
    The second phase trains them together, by the language-model loss, by distillation from the
    untouched model, or by both. Either phase may have no steps.

    Args:
        host: Hub id or folder of the base model, or a checkpoint or an export to continue from.
        layers: Indices of the layers to convert and train, or all. With `lora` there may be none.
        torus: Settings of the converted layers.
        per_layer: Exceptions to `torus`, such as {0: {depth: 8}}.
        transfer_steps: Steps of attention transfer. None: 300, or 0 if the swap harms no layer.
        transfer_lr: Peak learning rate of transfer. None: set per layer, by its initial error.
        lm_steps: Steps of the second phase.
        lm_lr: Peak learning rate of the second phase.
        optimizer: AdamW and the shape of the schedule.
        gradient_checkpointing: Recompute each block in backward, which saves memory and takes
            about half as long again. auto does so only if the run might not fit otherwise.
        revision: The base model's branch, tag or commit on the hub.
        gate_lr: The peak learning rate of an attention's own parameters, if it starts as the base
            model's: a gated layer's gates and fusion, for instance.
        gate_penalty: The weight of the L1 penalty on each gate. It closes those that do not help.
        lora: With a rank, adapters in every block are trained, and no projection is trained whole.
        control: Train the control instead: ordinary attention with as many trained parameters.
        bfloat16_linear: Multiply in bfloat16 in the linear layers alone, which some CPUs do faster.
        attention: A subclass of tam.Attention, as module.Class, which takes the place of `torus`.
            Give its settings as --model.attention.NAME, or write {class: …, settings: {…}}.
        distillation: The weight, from 0 to 1, of the KL divergence from the untouched model in the
            second phase's loss. The language-model loss has the rest.
        own_transfer_lr: Peak learning rate of an attention's own parameters in transfer. They are
            new, and may need a far higher one than the projections. None: their layer's rate.
        transfer_noise: The share of tokens, from 0 to 1, that transfer replaces by random ones, so
            that the layers are also repaired for tokens that the training text lacks.
    """

    def __init__(
        self,
        host: str,
        layers: list[int] | Literal["all"] = [0],  # noqa: B006
        torus: TorusConfig = TorusConfig(),  # noqa: B008
        per_layer: dict[int, dict[str, Any]] | None = None,
        transfer_steps: int | None = None,
        transfer_lr: float | None = None,
        lm_steps: int = 100,
        lm_lr: float = 1e-4,
        optimizer: Optimizer = Optimizer(),  # noqa: B008
        gradient_checkpointing: bool | Literal["auto"] = "auto",
        revision: str | None = None,
        gate_lr: float = 1e-2,
        gate_penalty: float = 0.0,
        lora: Lora = Lora(),  # noqa: B008
        control: bool = False,
        bfloat16_linear: bool = False,
        attention: str | dict[str, Any] | None = None,
        distillation: float = 0.0,
        own_transfer_lr: float | None = None,
        transfer_noise: float = 0.0,
    ) -> None:
        check_whole("model.transfer_steps", transfer_steps or 0, 0)
        check_whole("model.lm_steps", lm_steps, 0)
        rates = {"transfer_lr": transfer_lr or 0, "lm_lr": lm_lr, "gate_lr": gate_lr}
        rates |= {"own_transfer_lr": own_transfer_lr or 0, "gate_penalty": gate_penalty}
        for name, value in rates.items():
            check_nonnegative(f"model.{name}", value)
        for name, value in {"distillation": distillation, "transfer_noise": transfer_noise}.items():
            if not 0 <= value <= 1:
                raise TamError(f"model.{name} must lie between 0 and 1, not {value}.")
        super().__init__([("lm", 1, lm_lr)], optimizer, distillation if lm_steps else 0.0)
        self.attention = None if attention is None else Custom.of(attention)
        self.open_host(host, revision, self.attention)
        self.bfloat16_linear = bfloat16_linear
        self.lora = lora if lora.rank else None
        self.layers: Conversions = {}
        if layers != [] or self.lora is None:
            self.layers = plan_layers(self.source, layers, self.attention or torus, per_layer or {})
        self.added = sorted(self.layers.keys() - self.source.conversions.keys())
        self.samples = self._sampled()
        # Their own parameters learn at gate_lr, and so do those that stand for them in a control.
        self.unharmed = {
            i for i, x in self.samples.items() if x.starts_as_host and not x.config.is_ordinary
        }
        if gate_penalty and not any(map(has_gates, self.samples.values())):
            raise TamError("model.gate_penalty needs gates. Set model.torus.gate to true.")
        if transfer_steps is None:
            transfer_steps = TRANSFER_STEPS if self.harmed else 0
        if lm_steps == 0 and (transfer_steps == 0 or not self.harmed):
            raise TamError(
                "model.transfer_steps and model.lm_steps are both 0, or the layers need no "
                "transfer. A conversion with no training needs no run: give --layers to any task."
            )
        self.plan_phases([("transfer", transfer_steps, 1.0), ("lm", lm_steps, lm_lr)])
        if control:
            self._make_ordinary()
        if self.stays_untouched and not (self.added and self.is_control):
            raise TamError(
                "This run starts as the untouched model, as one with only gated layers or adapters "
                "does, so distillation alone has nothing to teach it. Set model.distillation "
                "below 1, such as 0 for the language-model loss alone."
            )
        self.conversions = self.source.conversions | self.layers
        self.transfer_lr, self.gate_lr, self.gate_penalty = transfer_lr, gate_lr, gate_penalty
        self.own_transfer_lr, self.transfer_noise = own_transfer_lr, transfer_noise
        # All layers share one rate until their errors are measured, and in checkpoint format 1.
        rate = transfer.FULL_RATE if transfer_lr is None else transfer_lr
        self.transfer_rates = dict.fromkeys(self.harmed, rate)
        self.recomputes_if_tight = gradient_checkpointing == "auto"
        self.gradient_checkpointing = gradient_checkpointing is True

    def _make_ordinary(self) -> None:
        """Turn this run into its control. The phases stay, so each step gets the same batch."""
        if not self.added:
            raise TamError("This run converts no layer, so it is its own control.")
        host = self.source.config
        for layer in self.added:
            control = control_of(self.layers[layer], layer_in(host, layer))
            self.layers |= plan(host, [layer], control)
        self.samples = self._sampled()

    def _sampled(self) -> dict[int, Attention]:
        """Build each trained layer's attention, to ask it about itself before any weights load."""
        return {i: sample(x, layer_in(self.source.config, i)) for i, x in self.layers.items()}

    @property
    def harmed(self) -> list[int]:
        """The new layers whose output the swap changes, and which transfer has to repair."""
        return [i for i in self.added if not self.samples[i].starts_as_host]

    @property
    def is_control(self) -> bool:
        """True if the layers that this run converts are ordinary attention."""
        return all(self.layers[layer].is_ordinary for layer in self.added)

    @property
    def starts_as_teacher(self) -> bool:
        return not self.harmed

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data, host = self.trainer.datamodule, self.source.config  # type: ignore[attr-defined]
        if seq_len := getattr(data, "seq_len", None):
            check_positions(host, seq_len, "data.seq_len")
            context = declared_length(host) or trained_length(host) or seq_len
            imitates = {
                "model.transfer_steps": self.harmed and self.phases[0].name == "transfer",
                "model.distillation": self.distillation,
            }
            settings = " and ".join(name for name, does in imitates.items() if does)
            if stage == "fit" and settings and seq_len > context:
                raise TamError(
                    f"data.seq_len {seq_len} is past the {context} tokens that the host reads, so "
                    f"training would imitate a broken model. Lower it, or set {settings} to 0."
                )
        if (size := getattr(data, "vocab_size", None) or 0) > host.vocab_size:
            raise TamError(f"data.vocab_size {size} is over the host's {host.vocab_size}.")
        device, dtype = self.trainer.strategy.root_device, FROZEN_DTYPES[self.trainer.precision]
        check_can_run(self.conversions.values(), device, dtype)

    def footprint(self, sizes: Sizes) -> Footprint:
        return footprint_of(self, sizes)

    def memory_advice(self) -> str:
        return advice_for(self)

    def configure_model(self) -> None:
        if hasattr(self, "model"):
            return
        self.source.conversions |= {i: c for i, c in self.layers.items() if i not in self.added}
        if self.recomputes_if_tight and self.trainer.state.fn == "fit":
            self.gradient_checkpointing = self._is_tight()
        self.model = model = self.load_frozen_host(self.packs and self.lora is None)
        self.originals = nn.ModuleDict(
            {str(i): copy.deepcopy(attention_of(model, i)) for i in self.layers}
        )
        merged = adapters.merged_names(self.source.trained)
        earlier = {name: x for name, x in model.named_parameters() if name in merged}
        self._convert_and_unfreeze(model)
        self.inherited = {
            checkpoint.PREFIX + name: parameter.detach().clone()
            for name, parameter in sorted(earlier.items())
            if not parameter.requires_grad
        }
        self.speed_up(model)
        if self.packs:  # so that the untouched layers round as this run's do at its start
            pack_frozen(self.originals) if self.lora else self.originals.float()
        if self.gradient_checkpointing:
            recompute_blocks(model)
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            architecture = architecture_of(model.config)
            names = (architecture.attention, architecture.mlp)
            units = [getattr(block, name) for block in blocks_of(model) for name in names]
            assert self.device_mesh is not None
            shard([*units, *self.originals.values()], self.device_mesh)
        self.train()

    def _is_tight(self) -> bool:
        """Say whether any rank might run out of memory if it kept every block's activations."""
        trainer, strategy = self.trainer, self.trainer.strategy
        fits = fits_easily(self.expected_memory(), strategy.root_device, trainer.num_devices)
        is_tight = strategy.reduce_boolean_decision(not fits, all=False)
        if is_tight and trainer.is_global_zero:
            print("Memory is tight, so this run uses gradient checkpointing.", flush=True)
        return is_tight

    def _convert_and_unfreeze(self, model: PreTrainedModel) -> None:
        if self.lora is not None:  # first, so that a control's adapters start alike
            adapters.add_adapters(model, self.lora)
        convert(model, {layer: self.layers[layer] for layer in self.added})
        for layer in self.layers:
            if self.lora is None:
                unfreeze_attention(model, layer)
            else:
                tori(model)[layer].requires_grad_(True)

    def switch_dropout_on(self) -> None:
        """Enable dropout only in trained layers, since frozen weights cannot adapt to its noise."""
        self.model.eval()
        for block in blocks_of(self.model):
            block.training = True  # gradient checkpointing checks this flag
        for layer in self.layers:
            attention_of(self.model, layer).train()
        for adapted in adapters.adapted_layers(self.model):
            adapted.lora_dropout.train()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return AdamW with one group for each parameter, matrices first."""
        named = sorted(self.trained_parameters().items(), key=lambda item: item[1].ndim < 2)
        self.group_names = [name for name, _ in named]
        return torch.optim.AdamW([{"params": [parameter]} for _, parameter in named])

    def set_rates(self, optimizer: torch.optim.Optimizer) -> None:
        settings = self.optimizer_settings
        for name, group in zip(self.group_names, optimizer.param_groups, strict=True):
            phase = self.phase._replace(peak_lr=self._peak_rate(name))
            group["lr"] = phase.learning_rate(self.global_step, settings)
            group["betas"] = (settings.beta1, settings.beta2)
            group["weight_decay"] = settings.weight_decay * (group["params"][0].ndim > 1)

    def _peak_rate(self, name: str) -> float:
        layer = layer_of(name)
        if name.endswith(".reach") or self.stays_untouched:  # whatever moments a checkpoint holds
            return 0.0
        is_own = ".torus." in name
        if self.phase.name == "transfer":
            if is_own and layer in self.transfer_rates and self.own_transfer_lr is not None:
                return self.own_transfer_lr
            return self.transfer_rates.get(layer, 0.0)
        return self.gate_lr if layer in self.unharmed and is_own else self.phase.peak_lr

    def on_train_start(self) -> None:
        super().on_train_start()
        measures = self.transfer_lr is None and self.harmed and self.phase.name == "transfer"
        if measures and self.global_step == 0:
            held_out = self.trainer.datamodule.held_out  # type: ignore[attr-defined]
            window = move_data_to_device(batch_of(held_out[:1]), self.device)
            with evaluating(self), self.trainer.precision_plugin.forward_context():
                errors = self.transfer_errors(window["tokens"][:, :-1], window.get("present"))
            width = self.model.config.hidden_size
            self.transfer_rates = {
                i: transfer.safe_rate(float(x), width) for i, x in errors.items()
            }

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        if self.phase.name != "transfer":
            return super().training_step(batch)
        tokens = batch["tokens"][:, :-1]
        if self.transfer_noise:
            vocabulary = min(len(self.tokenizer), self.source.config.vocab_size)
            tokens = transfer.with_random_tokens(tokens, self.transfer_noise, vocabulary)
        errors = self.transfer_errors(tokens, batch.get("present"))
        loss = sum(errors.values(), self.zero_loss()) / max(1, len(errors))
        logged = {f"transfer_error/layer_{i}": error.detach() for i, error in errors.items()}
        return {"loss": loss, "train/transfer_loss": loss.detach(), **logged}

    def transfer_errors(self, tokens: Tensor, present: Tensor | None = None) -> dict[int, Tensor]:
        """Return each harmed layer's relative error on the `tokens` (B, N) that are `present`."""
        originals = {layer: self.originals[str(layer)] for layer in self.harmed}
        if not originals:
            return {}
        return transfer.transfer_errors(
            self.model, originals, self.untouched(), tokens, present, self.gradient_checkpointing
        )

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.gate_penalty:
            shrink_gates(self.model, self.trainer.optimizers[0], self.gate_penalty)

    def header(self) -> dict[str, Any]:
        return super().header() | {"lora": self.lora and asdict(self.lora)}

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_save_checkpoint(content)
        content["transfer_rates"], content["transfer_lr"] = self.transfer_rates, self.transfer_lr

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_load_checkpoint(content)
        if self.transfer_lr is None:
            first, given = self.phases[0], content.get("transfer_lr")
            transfers = first.name == "transfer" and 0 < content["global_step"] < first.stop
            if self.trainer.state.fn == "fit" and transfers and given is not None:
                raise TamError(
                    f"--ckpt_path was trained with model.transfer_lr {given}, and a layer's own "
                    "rate can be measured only at the start. Give that or another rate."
                )
            self.transfer_rates = content.get("transfer_rates", self.transfer_rates)
        for saved in content.get("optimizer_states", ()):  # format 1 has two groups, in this order
            groups = saved["param_groups"]
            saved["param_groups"] = [g | {"params": [i]} for g in groups for i in g["params"]]
