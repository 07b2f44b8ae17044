"""The base LightningModules, which handle the schedule, resuming and small checkpoints."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tam.attention.config import parse
from tam.models import checkpoint
from tam.support.errors import TamError
from tam.support.internals.lightning import set_max_steps
from tam.support.metrics import WeightedMean
from tam.support.modes import evaluating
from tam.training.batches import Batch
from tam.training.checkpoints import CheckpointFiles
from tam.training.gates import GateMonitor
from tam.training.held_out import HeldOutRecord, Scores
from tam.training.losses import language_model_loss
from tam.training.monitor import AttentionMonitor, StepMonitor, log_scalars
from tam.training.schedule import Optimizer, Phase, lay_out
from tam.training.watchers import Watchers

FROZEN_DTYPES = {
    "32-true": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "16-mixed": torch.float16,
}


class ScheduledModule(LightningModule):
    """A LightningModule that trains in phases, and saves only the weights that it trains.

    The learning rate is a function of the step, and the random state a function of one seed and the
    data's position. So a resumed run repeats an uninterrupted one, whatever callbacks have run.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    def __init__(self, phases: list[tuple[str, int, float]], optimizer: Optimizer) -> None:
        super().__init__()
        self.plan_phases(phases)
        self.optimizer_settings = optimizer
        self.rng_seed = torch.initial_seed()
        self.inherited: dict[str, Tensor] = {}  # trained by an earlier run, and frozen in this one

    def plan_phases(self, phases: list[tuple[str, int, float]]) -> None:
        """Set the phases of the run, each given as (name, steps, peak learning rate)."""
        self.wanted_phases, self.phases = phases, lay_out(phases, max_steps=0)

    def header(self) -> dict[str, Any]:
        """Return the checkpoint's description of the model; see `tam.models.checkpoint`."""
        raise NotImplementedError

    def check_resumes(self, saved: Mapping[str, Any]) -> None:
        """Raise unless the saved checkpoint header describes this model."""
        for name, value in self.header().items():
            if difference := _first_difference(name, saved.get(name), value):
                raise TamError(
                    f"--ckpt_path is of another model: {difference}. Use the checkpoint's "
                    "settings, or start a new run without --ckpt_path."
                )

    @property
    def phase(self) -> Phase:
        return next((p for p in self.phases if self.global_step < p.stop), self.phases[-1])

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.precision not in FROZEN_DTYPES:
            raise TamError(
                f"trainer.precision {trainer.precision} would not keep the trained weights in "
                f"float32. Use one of {', '.join(FROZEN_DTYPES)}."
            )
        trainer.strategy.checkpoint_io = CheckpointFiles()
        self.phases = lay_out(self.wanted_phases, trainer.max_steps)
        if trainer.max_steps == -1:
            set_max_steps(trainer, self.phases[-1].stop)

    def configure_callbacks(self) -> list[Callback]:
        return [StepMonitor(), Watchers()]

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = self.trained_parameters().values()
        groups = [[p for p in parameters if (p.ndim > 1) == matrix] for matrix in (True, False)]
        return torch.optim.AdamW([{"params": group} for group in groups])

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        entropy = [self.rng_seed, self.global_rank, *batch["cursor"]]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        optimizer = self.trainer.optimizers[0]
        if self.global_step == self.phase.start:  # Adam's moments belong to the previous loss
            optimizer.state.clear()
        self.set_rates(optimizer)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.trainer.optimizers[0].zero_grad()  # free the gradients before callbacks evaluate

    def read_held_out(self) -> None:
        """Run `validation_step` on all held-out batches, outside Lightning's own loop."""
        with evaluating(self), self.trainer.precision_plugin.forward_context():
            for batch in self.trainer.datamodule.val_dataloader():  # type: ignore[attr-defined]
                self.validation_step(move_data_to_device(batch, self.device))

    def held_out_bytes(self) -> bytes:
        """Return the held-out data as bytes. Scores are comparable only if these are equal."""
        return self.trainer.datamodule.held_out.tobytes()  # type: ignore[attr-defined]

    def pop_scores(self) -> Scores:
        """Return the scores of the held-out batches since the last call, and reset them."""
        raise NotImplementedError

    def logged(self, group: str, scores: Scores) -> Scores:
        return {f"{group}/{name}": score for name, score in scores.items()}

    def on_validation_epoch_end(self) -> None:
        trainer: Any = self.trainer
        scores, record = self.pop_scores(), HeldOutRecord.of(trainer)
        is_whole = trainer.num_val_batches == [len(trainer.datamodule.val_dataloader())]
        if record and is_whole and trainer.state.fn == "fit" and not trainer.sanity_checking:
            record.note(trainer, self, scores)
        named = self.logged("test" if trainer.testing else "val", scores)
        # Lightning would count its own steps. A metric named "step" would set them, but
        # ModelCheckpoint would then name its files by that, and overwrite them.
        is_fit = trainer.state.fn == "fit"  # `validate` and `test` show only what is logged here
        self.log_dict(named, sync_dist=True, logger=not is_fit)
        if is_fit and not trainer.sanity_checking:
            log_scalars(trainer, named)

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def tokens_trained_on(self, batch: Batch) -> int:
        return int(batch["present"].sum()) if "present" in batch else batch["tokens"][:, 1:].numel()

    def set_rates(self, optimizer: torch.optim.Optimizer) -> None:
        settings = self.optimizer_settings
        for group, decay in zip(optimizer.param_groups, (settings.weight_decay, 0.0), strict=True):
            group["lr"] = self.phase.learning_rate(self.global_step, settings)
            group["betas"], group["weight_decay"] = (settings.beta1, settings.beta2), decay

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        trained = {name: content["state_dict"][name] for name in self.trained_parameters()}
        content["state_dict"] = trained = self.inherited | trained
        content["rng"] = {"seed": self.rng_seed}
        content[checkpoint.HEADER] = {
            "format_version": checkpoint.FORMAT_VERSION,
            **self.header(),
            "trained": [name.removeprefix(checkpoint.PREFIX) for name in trained],
        }

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        self.check_resumes(content[checkpoint.HEADER])
        expected = [*self.inherited, *self.trained_parameters()]
        checkpoint.check_keys(expected, content["state_dict"], "--ckpt_path")
        self.rng_seed = content["rng"]["seed"]

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load a state that may lack frozen weights but no trained ones, whatever `strict` says."""
        trained = self.trained_parameters()
        checkpoint.check_keys(trained, trained.keys() & state_dict.keys(), "The state")
        return super().load_state_dict(state_dict, strict=False, assign=assign)


class LanguageModelModule(ScheduledModule):
    """A `ScheduledModule` whose model is judged by its held-out perplexity."""

    learns_from_chats = True

    def __init__(self, phases: list[tuple[str, int, float]], optimizer: Optimizer) -> None:
        super().__init__(phases, optimizer)
        self.held_out_loss = WeightedMean()

    def configure_callbacks(self) -> list[Callback]:
        own = [AttentionMonitor(), GateMonitor(), HeldOutRecord()]
        return [*super().configure_callbacks(), *own]

    @property
    def start_tag(self) -> str:
        return "swapped" if hasattr(self, "untouched") else "initial"

    @property
    def stages(self) -> dict[str, str]:
        """The stages of the run that `HeldOutRecord` scores, mapped to their printed labels."""
        start = {"start": "before training"}
        if hasattr(self, "untouched"):
            start = {"untouched": "untouched", "start": "just after the swap"}
        later = {"resumed": "on resuming", "transfer": "after transfer", "lm": "after training"}
        return start | later

    def judged_loss(self, scores: Scores) -> float:
        return scores["loss"]

    def held_out_table(self, stages: Mapping[str, Scores]) -> list[str]:
        rows = (f"  {self.stages[name]:<20}{x['perplexity']:10.2f}" for name, x in stages.items())
        return ["Held-out perplexity", *rows]

    def switch_dropout_on(self) -> None:
        self.model.train()

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        self.switch_dropout_on()
        loss = language_model_loss(self.model, batch["tokens"], batch.get("learned")).mean()
        return {"loss": loss, "train/lm_loss": loss.detach()}

    def validation_step(self, batch: Batch) -> None:
        learned = batch.get("learned")
        weights = batch["real"] if learned is None else batch["real"] * learned.sum(1)
        self.held_out_loss.update(
            language_model_loss(self.model, batch["tokens"], learned), weights
        )

    def pop_scores(self) -> Scores:
        loss = self.held_out_loss.compute()
        self.held_out_loss.reset()
        if not loss.exp().isfinite():
            raise TamError(
                f"The held-out loss is {loss.item():.4g} at step {self.global_step}: the model has "
                "diverged. Lower the learning rate, or use a wider --trainer.precision."
            )
        return {"loss": float(loss), "perplexity": float(loss.exp())}


def _first_difference(name: str, saved: Any, current: Any) -> str | None:
    # All backends compute the same function, and a model from scratch reads any length.
    if name.endswith((".backend", ".max_position_embeddings")):
        return None
    if isinstance(saved, dict) and isinstance(current, dict):
        if name.startswith("layers.") or name.endswith(".torus"):
            saved, current = asdict(parse(saved)), asdict(parse(current))
        if saved.keys() != current.keys():
            return f"its {name} are {', '.join(saved)}, not {', '.join(current)}"
        differences = (
            _first_difference(f"{name}.{key}", saved[key], current[key]) for key in saved
        )
        return next(filter(None, differences), None)
    return None if saved == current else f"its {name} is {saved!r}, not {current!r}"
